//! Opens the broker's SQLite databases. Each records its type and format version, and any other file is left untouched.

use std::fs::{OpenOptions, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{OpenOptionsExt as _, PermissionsExt as _};
use std::path::{Path, PathBuf};
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags};

const MODE: u32 = 0o600;
/// How long to wait for the database's lock, which only an outside tool can hold. Callers are blocked meanwhile, so the
/// wait is short.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
/// Pages are small because a commit copies each page that it touches to the WAL, and most commits add one small row to
/// each of four pages.
const PAGE_BYTES: i64 = 1024;
/// The WAL size that triggers a checkpoint, which waits for the disk.
const WAL_BYTES: i64 = 4 << 20;
/// The size to which the WAL is truncated after a burst of writes.
const WAL_BYTES_KEPT: i64 = 16 << 20;

/// Describes one type of database.
pub struct Layout {
    /// The database's name in error messages, such as "log".
    pub what: &'static str,
    /// Identifies the type of database. Stored in `application_id`.
    pub tag: [u8; 4],
    /// The version of `schema`, kept in `user_version`.
    pub format: i32,
    pub schema: &'static str,
    /// Whether each commit is synced to disk, and deleted data is overwritten.
    pub sync_and_wipe: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot open the {what} {}: {cause}", path.display())]
    Open { what: &'static str, path: PathBuf, cause: String },
    #[error("cannot open the {what} {}, since its disk is full or failing: {cause}", path.display())]
    NoRoom { what: &'static str, path: PathBuf, cause: String },
    #[error("{} is not an agsh {what}; move it away, and agsh will start a new one", path.display())]
    Foreign { what: &'static str, path: PathBuf },
    #[error(
        "the {what} {} has format {found}, and this agsh knows only format {known}; use the agsh that wrote it, or move it away",
        path.display()
    )]
    Format { what: &'static str, path: PathBuf, found: i32, known: i32 },
}

impl Layout {
    pub fn failure(&self, path: &Path, cause: &dyn std::error::Error) -> Error {
        Error::Open { what: self.what, path: path.into(), cause: cause.to_string() }
    }
}

/// Opens a database for writing, creating it if it does not exist.
pub fn open(path: &Path, layout: &Layout) -> Result<Connection, Error> {
    let failed = |cause: &dyn std::error::Error| layout.failure(path, cause);
    let no_space = |cause: &dyn std::error::Error| Error::NoRoom {
        what: layout.what,
        path: path.into(),
        cause: cause.to_string(),
    };
    // Create the file here, since SQLite would make it world-readable. The WAL and other side files inherit its mode.
    match OpenOptions::new().write(true).create_new(true).mode(MODE).open(path) {
        Err(cause) if cause.kind() == ErrorKind::StorageFull => return Err(no_space(&cause)),
        Err(cause) if cause.kind() != ErrorKind::AlreadyExists => return Err(failed(&cause)),
        _ => {}
    }
    let db = connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE).map_err(|cause| failed(&cause))?;
    let &Layout { what, tag, format: known, .. } = layout;
    let is_new = match identify(&db) {
        Ok((0, 0, 0)) => true,
        Ok((id, found, _)) if id.to_be_bytes() == tag && found == known => false,
        Ok((id, found, _)) if id.to_be_bytes() == tag => {
            return Err(refuse(&db, path, Error::Format { what, path: path.into(), found, known }));
        }
        Err(cause) if is_out_of_space(&cause) => {
            return Err(refuse(&db, path, no_space(&cause)));
        }
        Err(cause) if cause.sqlite_error_code() != Some(ErrorCode::NotADatabase) => return Err(failed(&cause)),
        _ => return Err(refuse(&db, path, Error::Foreign { what, path: path.into() })),
    };
    std::fs::set_permissions(path, Permissions::from_mode(MODE)).map_err(|cause| failed(&cause))?;
    match prepare(&db, layout, is_new) {
        Ok(()) => Ok(db),
        Err(cause) if is_out_of_space(&cause) => Err(no_space(&cause)),
        Err(cause) => Err(failed(&cause)),
    }
}

/// Checks the type and format version of a database that [`open`] could not open.
pub(crate) fn check_format(db: &Connection, path: &Path, layout: &Layout) -> Result<(), Error> {
    let &Layout { what, tag, format: known, .. } = layout;
    match identify(db).map_err(|cause| layout.failure(path, &cause))? {
        (id, ..) if id.to_be_bytes() != tag => Err(Error::Foreign { what, path: path.into() }),
        (_, found, _) if found != known => Err(Error::Format { what, path: path.into(), found, known }),
        _ => Ok(()),
    }
}

/// Whether `error` may mean that the disk is full. SQLite reports some such failures as plain I/O errors.
pub(crate) fn is_out_of_space(error: &rusqlite::Error) -> bool {
    matches!(error.sqlite_error_code(), Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure))
}

/// Opens a reader that writes nothing to disk, by keeping the WAL index in its own memory. The process must have no
/// other kind of connection to the database.
pub(crate) fn open_reader_on_full_disk(path: &Path) -> rusqlite::Result<Connection> {
    let mut index = path.as_os_str().to_owned();
    index.push("-shm");
    // SQLite needs the `-shm` file to exist, but it may be empty.
    let _ = OpenOptions::new().write(true).create_new(true).mode(MODE).open(index);
    let encoded = percent_encode(path.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC);
    let uri = PathBuf::from(format!("file:{encoded}?readonly_shm=1"));
    connect(&uri, OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI)
}

pub(crate) fn open_reader(path: &Path) -> rusqlite::Result<Connection> {
    connect(path, OpenFlags::SQLITE_OPEN_READ_ONLY)
}

fn connect(path: &Path, access: OpenFlags) -> rusqlite::Result<Connection> {
    let db = Connection::open_with_flags(path, access | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    db.busy_timeout(BUSY_TIMEOUT)?;
    // The broker cannot write to the directories in which SQLite would make temporary files.
    db.pragma_update(None, "temp_store", "MEMORY")?;
    Ok(db)
}

/// Returns the file's application id, its format version, and its number of tables and indexes.
fn identify(db: &Connection) -> rusqlite::Result<(i32, i32, i64)> {
    db.query_row(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
         FROM pragma_application_id, pragma_user_version",
        [],
        |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)),
    )
}

/// Returns `why`, after making sure that closing `db` will not checkpoint a WAL that the file's owner left behind.
fn refuse(db: &Connection, path: &Path, why: Error) -> Error {
    let mut wal = path.as_os_str().to_owned();
    wal.push("-wal");
    if std::fs::metadata(wal).is_ok_and(|wal| wal.len() > 0) {
        // This fails only for an option that SQLite does not know.
        let _ = db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true);
    }
    why
}

fn prepare(db: &Connection, layout: &Layout, is_new: bool) -> rusqlite::Result<()> {
    if layout.sync_and_wipe {
        // A WAL would retain deleted data, so use SQLite's default rollback journal.
        db.pragma_update(None, "synchronous", "EXTRA")?;
        db.pragma_update(None, "secure_delete", true)?;
    } else {
        db.pragma_update(None, "page_size", PAGE_BYTES)?;
        db.pragma_update(None, "journal_mode", "WAL")?;
        db.pragma_update(None, "synchronous", "NORMAL")?;
        db.pragma_update(None, "wal_autocheckpoint", WAL_BYTES / PAGE_BYTES)?;
        db.pragma_update(None, "journal_size_limit", WAL_BYTES_KEPT)?;
    }
    if is_new {
        let Layout { schema, format, .. } = layout;
        let id = i32::from_be_bytes(layout.tag);
        db.execute_batch(&format!(
            "BEGIN IMMEDIATE; {schema} PRAGMA application_id = {id}; PRAGMA user_version = {format}; COMMIT;"
        ))?;
    }
    Ok(())
}
