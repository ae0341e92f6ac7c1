//! The database file: its format, and how it is made and opened.

use std::fs::{OpenOptions, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{OpenOptionsExt as _, PermissionsExt as _};
use std::path::Path;
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags};

use super::Error;

/// The version of the layout below, kept in `user_version`.
pub const FORMAT: i32 = 1;
const APPLICATION_ID: i32 = i32::from_be_bytes(*b"agsh");
const MODE: u32 = 0o600;
/// Only a tool from outside can hold the lock. Calls wait on the log, so they are refused after this long.
const LOCK_WAIT: Duration = Duration::from_secs(5);
/// What the write-ahead file shrinks back to after a burst.
const WAL_BYTES_KEPT: i64 = 16 << 20;

const SCHEMA: &str = "
    CREATE TABLE events (
        seq INTEGER PRIMARY KEY,
        run_id TEXT NOT NULL,
        uid INTEGER NOT NULL,
        kind TEXT NOT NULL,
        body BLOB NOT NULL,
        hash BLOB NOT NULL
    ) STRICT;
    CREATE INDEX events_by_run ON events (run_id);
    CREATE INDEX events_by_uid ON events (uid);
    CREATE INDEX events_by_kind ON events (kind);
    CREATE TABLE head (id INTEGER PRIMARY KEY CHECK (id = 1), seq INTEGER NOT NULL, hash BLOB NOT NULL) STRICT;
    INSERT INTO head VALUES (1, 0, zeroblob(32));
    CREATE TABLE marks (name TEXT PRIMARY KEY, value INTEGER NOT NULL) STRICT, WITHOUT ROWID;
";

/// Opens the log for writing, and makes it if there is none.
pub fn open_writer(path: &Path) -> Result<Connection, Error> {
    let failed = |cause: &dyn std::error::Error| Error::Open { path: path.into(), cause: cause.to_string() };
    // Made here, since SQLite would make it readable by all. Its side files take this file's mode.
    match OpenOptions::new().write(true).create_new(true).mode(MODE).open(path) {
        Err(cause) if cause.kind() != ErrorKind::AlreadyExists => return Err(failed(&cause)),
        _ => {}
    }
    let db = connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE).map_err(|cause| failed(&cause))?;
    let is_new = match identify(&db) {
        Ok((0, 0, 0)) => true,
        Ok((APPLICATION_ID, FORMAT, _)) => false,
        Ok((APPLICATION_ID, found, _)) => return Err(refuse(&db, path, Error::Format { path: path.into(), found })),
        Err(cause) if cause.sqlite_error_code() != Some(ErrorCode::NotADatabase) => return Err(failed(&cause)),
        _ => return Err(refuse(&db, path, Error::Foreign { path: path.into() })),
    };
    std::fs::set_permissions(path, Permissions::from_mode(MODE)).map_err(|cause| failed(&cause))?;
    prepare(&db, is_new).map_err(|cause| failed(&cause))?;
    Ok(db)
}

pub fn open_reader(path: &Path) -> rusqlite::Result<Connection> {
    connect(path, OpenFlags::SQLITE_OPEN_READ_ONLY)
}

fn connect(path: &Path, access: OpenFlags) -> rusqlite::Result<Connection> {
    let db = Connection::open_with_flags(path, access | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    db.busy_timeout(LOCK_WAIT)?;
    Ok(db)
}

/// The file's application id, its format, and how many tables and indexes it has.
fn identify(db: &Connection) -> rusqlite::Result<(i32, i32, i64)> {
    db.query_row(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
         FROM pragma_application_id, pragma_user_version",
        [],
        |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)),
    )
}

/// Sees to it that closing `db` does not fold a write-ahead file that its owner left into the database.
fn refuse(db: &Connection, path: &Path, why: Error) -> Error {
    let mut wal = path.as_os_str().to_owned();
    wal.push("-wal");
    if std::fs::metadata(wal).is_ok_and(|wal| wal.len() > 0) {
        // This fails only for an option that SQLite does not know.
        let _ = db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true);
    }
    why
}

fn prepare(db: &Connection, is_new: bool) -> rusqlite::Result<()> {
    db.pragma_update(None, "journal_mode", "WAL")?;
    db.pragma_update(None, "synchronous", "NORMAL")?;
    db.pragma_update(None, "journal_size_limit", WAL_BYTES_KEPT)?;
    if is_new {
        db.execute_batch(&format!(
            "BEGIN IMMEDIATE; {SCHEMA} PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT}; COMMIT;"
        ))?;
    }
    Ok(())
}
