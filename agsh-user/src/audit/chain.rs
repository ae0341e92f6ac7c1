//! The hash chain: how it grows, and how it is checked.

use prost::Message as _;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, Row};
use sha2::{Digest as _, Sha256};

use crate::proto::{Event, VerifyResponse};

/// A check lets go of the database this often, because a reader keeps the write-ahead file from being reused.
const ROWS_PER_READ: i64 = 1024;

/// The end of a chain. The default is that of an empty one.
#[derive(Clone, Copy, Default)]
pub struct Head {
    pub seq: i64,
    pub hash: [u8; 32],
}

impl Head {
    pub fn load(db: &Connection) -> rusqlite::Result<Self> {
        db.prepare_cached("SELECT seq, hash FROM head")?
            .query_row([], |row| Ok(Self { seq: row.get(0)?, hash: row.get(1)? }))
    }

    pub fn save(&self, db: &Connection) -> rusqlite::Result<()> {
        db.prepare_cached("UPDATE head SET seq = ?, hash = ?")?.execute((self.seq, self.hash)).map(drop)
    }

    pub fn next_seq(&self) -> i64 {
        self.seq.saturating_add(1)
    }

    /// The head once an event with these stored bytes follows.
    pub fn then(&self, body: &[u8]) -> Self {
        Self { seq: self.next_seq(), hash: Sha256::new().chain_update(self.hash).chain_update(body).finalize().into() }
    }
}

/// Checks every event up to the head that the store records at the start of the check.
pub fn verify(db: &Connection) -> rusqlite::Result<VerifyResponse> {
    let mut sound = Head::default();
    let problem = first_problem(db, &mut sound)?;
    let seq = sound.seq.cast_unsigned();
    Ok(VerifyResponse {
        intact: problem.is_none(),
        events: seq,
        head_seq: seq,
        head_hash: hex::encode(sound.hash),
        broken_seq: problem.as_ref().map_or(0, |(seq, _)| seq.cast_unsigned()),
        problem: problem.map(|(seq, what)| format!("event {seq} {what}")).unwrap_or_default(),
    })
}

/// Moves `sound` along the chain, and names the event at which that stops short.
fn first_problem(db: &Connection, sound: &mut Head) -> rusqlite::Result<Option<(i64, String)>> {
    // One snapshot for both, or an event that is being added would look like one past the head.
    let snapshot = db.unchecked_transaction()?;
    let last: i64 = db.query_row("SELECT coalesce(max(seq), 0) FROM events", [], |row| row.get(0))?;
    let recorded = match Head::load(db) {
        Err(cause) if cause.sqlite_error().is_some() => return Err(cause),
        recorded => recorded.ok(),
    };
    snapshot.finish()?;

    let mut select = db.prepare_cached(
        "SELECT seq, body, hash, run_id, uid, kind FROM events WHERE seq BETWEEN ? AND ? ORDER BY seq LIMIT ?",
    )?;
    let mut from = i64::MIN;
    while from <= last {
        let mut rows = select.query((from, last, ROWS_PER_READ))?;
        let before = sound.seq;
        while let Some(row) = rows.next()? {
            match follow(sound, row)? {
                Ok(next) if recorded.is_none_or(|recorded| next.seq <= recorded.seq) => *sound = next,
                Ok(next) => return Ok(Some((next.seq, "lies past the recorded end of the log".into()))),
                Err(what) => return Ok(Some((sound.next_seq(), what))),
            }
        }
        if sound.seq == before {
            break;
        }
        from = sound.next_seq();
    }
    Ok(match recorded {
        None => Some((sound.next_seq(), "may be missing: the record of the log's end is gone or damaged".into())),
        Some(Head { seq, .. }) if seq != sound.seq => {
            Some((sound.next_seq(), format!("is missing: the log was cut short, and ran to event {seq}")))
        }
        Some(Head { seq, hash }) if hash != sound.hash => {
            Some((seq, "does not have the hash recorded for the end of the log".into()))
        }
        Some(_) => None,
    })
}

/// The head after `row`, or what is wrong with the event that should follow `head`.
fn follow(head: &Head, row: &Row<'_>) -> rusqlite::Result<Result<Head, String>> {
    let seq: i64 = row.get("seq")?;
    if seq != head.next_seq() {
        return Ok(Err(format!("is missing: event {seq} is in its place")));
    }
    let body = row.get_ref("body")?.as_blob().unwrap_or_default();
    let Ok(event) = Event::decode(body) else {
        return Ok(Err("was edited: its bytes are not an event".into()));
    };
    if event.seq != seq.cast_unsigned() {
        return Ok(Err(format!("was moved or replaced: its row holds event {}", event.seq)));
    }
    let next = head.then(body);
    if row.get_ref("hash")? != ValueRef::Blob(&next.hash) {
        return Ok(Err("was edited: its hash does not follow from its bytes and the event before".into()));
    }
    // The columns are outside the hash, and a change to one would hide the event from a filtered read.
    // A kind that only a later version knows has no name to compare.
    let columns = [
        Some(("run_id", ValueRef::from(event.run_id.as_str()))),
        Some(("uid", ValueRef::Integer(event.uid.into()))),
        event.kind.as_ref().map(|kind| ("kind", ValueRef::from(kind.name()))),
    ];
    for (column, expected) in columns.into_iter().flatten() {
        if row.get_ref(column)? != expected {
            return Ok(Err(format!("was edited: its {column} column disagrees with its bytes")));
        }
    }
    Ok(Ok(next))
}
