//! The format of the log's database.

use crate::sqlite::Layout;

/// Most events are of these kinds, so an index of them would spare no reader much, and cost each commit a page.
pub(crate) const COMMON_KINDS: [&str; 3] = ["call_started", "call_ended", "kernel_allowed"];
/// SQLite uses the index of kinds only for a query that has these very terms. For `NOT IN`, it would build a temporary
/// table of the three on each insert.
pub(crate) const IS_RARE: &str = "kind != 'call_started' AND kind != 'call_ended' AND kind != 'kernel_allowed'";

/// Calls wait for each commit, so the log does not wait for the disk.
pub(crate) const LAYOUT: Layout = Layout { what: "log", tag: *b"agsh", format: 1, schema: SCHEMA, is_careful: false };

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
