//! The format of the log's database.

use crate::sqlite::Layout;

/// The most frequent kinds of event. Indexing them would help readers little, and would cost each commit another page.
pub(crate) const COMMON_KINDS: [&str; 3] = ["call_started", "call_ended", "kernel_allowed"];
/// The condition of the partial index `events_by_kind`. SQLite uses that index only for a query with exactly these
/// terms. With `NOT IN`, it would build a temporary table on every insert.
pub(crate) const IS_RARE: &str = "kind != 'call_started' AND kind != 'call_ended' AND kind != 'kernel_allowed'";

/// The log's layout. Verb calls wait for each commit, so commits do not wait for an fsync.
pub(crate) const LAYOUT: Layout =
    Layout { what: "log", tag: *b"agsh", format: 1, schema: SCHEMA, sync_and_wipe: false };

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
    CREATE INDEX events_by_kind ON events (kind)
        WHERE kind != 'call_started' AND kind != 'call_ended' AND kind != 'kernel_allowed';
    CREATE TABLE head (id INTEGER PRIMARY KEY CHECK (id = 1), seq INTEGER NOT NULL, hash BLOB NOT NULL) STRICT;
    INSERT INTO head VALUES (1, 0, zeroblob(32));
    CREATE TABLE marks (name TEXT PRIMARY KEY, value INTEGER NOT NULL) STRICT, WITHOUT ROWID;
";
