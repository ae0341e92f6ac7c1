//! The SQLite store of unread messages, and of the senders that each inbox accepts.

use std::path::Path;
use std::sync::Mutex;

use agsh_api::proto::{InboxMessage, Receipt};
use agsh_audit::{Layout, sqlite};
use agsh_base::sync::lock;
use rusqlite::{Connection, Result, params};

/// `sync_and_wipe` is set because an accepted message must survive a power cut, and a read one must really be gone.
const LAYOUT: Layout =
    Layout { what: "store of messages", tag: *b"agms", format: 1, schema: SCHEMA, sync_and_wipe: true };
const SCHEMA: &str = "
    CREATE TABLE messages (
        place INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, from_user TEXT NOT NULL,
        from_run TEXT NOT NULL, to_user TEXT NOT NULL, to_run TEXT NOT NULL, sent INTEGER NOT NULL,
        bytes INTEGER NOT NULL, text TEXT NOT NULL, delivered INTEGER NOT NULL
    ) STRICT;
    CREATE INDEX messages_by_users ON messages (to_user, from_user);
    CREATE INDEX messages_delivered ON messages (to_run) WHERE delivered;
    CREATE TABLE senders (user TEXT NOT NULL, sender TEXT NOT NULL, PRIMARY KEY (user, sender)) STRICT, WITHOUT ROWID;
";

/// Users are stored by name, as in manifests, so a uid that is reassigned inherits no messages or permissions.
pub struct Store(Mutex<Connection>);

impl Store {
    pub fn open(state: &Path) -> Result<Self, sqlite::Error> {
        sqlite::open(&state.join("messages.sqlite"), &LAYOUT).map(|db| Self(Mutex::new(db)))
    }

    pub fn add(&self, receipt: &Receipt, text: &str) -> Result<()> {
        let Receipt { id, from_user, from_run_id, to_user, to_run_id, bytes, sent_unix_nano } = receipt;
        let values = params![id, from_user, from_run_id, to_user, to_run_id, sent_unix_nano, bytes.cast_signed(), text];
        lock(&self.0).execute("INSERT INTO messages VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, 0)", values)?;
        Ok(())
    }

    /// Lists the unread messages of a user and their runs, oldest first.
    pub fn unread(&self, user: &str) -> Result<Vec<Receipt>> {
        self.receipts(user, false)
    }

    /// Lists the messages of the last delivery to each of a user's runs.
    pub fn delivered(&self, user: &str) -> Result<Vec<Receipt>> {
        self.receipts(user, true)
    }

    fn receipts(&self, user: &str, delivered: bool) -> Result<Vec<Receipt>> {
        let db = lock(&self.0);
        let mut select = db.prepare_cached(
            "SELECT id, from_user, from_run, to_run, bytes, sent FROM messages
             WHERE to_user = ? AND delivered = ? ORDER BY place",
        )?;
        let rows = select.query_map((user, delivered), |row| {
            Ok(Receipt {
                id: row.get(0)?,
                from_user: row.get(1)?,
                from_run_id: row.get(2)?,
                to_user: user.into(),
                to_run_id: row.get(3)?,
                bytes: row.get::<_, i64>(4)?.cast_unsigned(),
                sent_unix_nano: row.get(5)?,
            })
        })?;
        rows.collect()
    }

    /// Loads a message's text. Returns `None` if the message has been deleted meanwhile.
    pub fn message(&self, receipt: Receipt) -> Result<Option<InboxMessage>> {
        let db = lock(&self.0);
        let mut select = db.prepare_cached("SELECT text FROM messages WHERE id = ?")?;
        let text = select.query_map([&receipt.id], |row| row.get(0))?.next().transpose()?;
        Ok(text.map(|text| InboxMessage { receipt: Some(receipt), text }))
    }

    pub fn remove(&self, receipts: &[Receipt]) -> Result<()> {
        let mut db = lock(&self.0);
        let change = db.transaction()?;
        for receipt in receipts {
            change.execute("DELETE FROM messages WHERE id = ?", [&receipt.id])?;
        }
        change.commit()
    }

    /// Marks `receipts` as the last delivery to a run, and deletes the previous delivery.
    pub fn mark_delivered(&self, run_id: &str, receipts: &[Receipt]) -> Result<()> {
        let mut db = lock(&self.0);
        let change = db.transaction()?;
        change.execute("DELETE FROM messages WHERE delivered AND to_run = ?", [run_id])?;
        for receipt in receipts {
            change.execute("UPDATE messages SET delivered = 1 WHERE id = ?", [&receipt.id])?;
        }
        change.commit()
    }

    /// Lists the runs that have a delivery stored.
    pub fn served_runs(&self) -> Result<Vec<String>> {
        let db = lock(&self.0);
        let mut select = db.prepare_cached("SELECT DISTINCT to_run FROM messages WHERE delivered")?;
        select.query_map([], |row| row.get(0))?.collect()
    }

    pub fn senders(&self, user: &str) -> Result<Vec<String>> {
        let db = lock(&self.0);
        let mut select = db.prepare_cached("SELECT sender FROM senders WHERE user = ? ORDER BY sender")?;
        select.query_map([user], |row| row.get(0))?.collect()
    }

    pub fn set_senders(&self, user: &str, senders: &[String]) -> Result<()> {
        let mut db = lock(&self.0);
        let change = db.transaction()?;
        change.execute("DELETE FROM senders WHERE user = ?", [user])?;
        for sender in senders {
            change.execute("INSERT INTO senders VALUES (?, ?)", [user, sender])?;
        }
        change.commit()
    }
}
