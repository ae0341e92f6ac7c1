//! Extends and verifies the log's hash chain.

use agsh_api::proto::event::Kind;
use agsh_api::proto::{Event, LogPruned, VerifyResponse};
use agsh_base::hash::{Sha256, sha256};
use prost::Message as _;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, OptionalExtension as _, Row};

use crate::error::Error;
use crate::schema::IS_RARE;

/// Verification starts a new read transaction after this many rows, because an open reader keeps SQLite from reusing
/// the WAL.
const ROWS_PER_READ: i64 = 1024;
const ROWS: &str = "SELECT seq, body, hash, run_id, uid, kind FROM events";

/// The sequence number and hash of a chain's last event. The default is the head of an empty chain.
#[derive(Clone, Copy, Default)]
pub(crate) struct Head {
    pub seq: i64,
    pub hash: [u8; 32],
}

impl Head {
    pub(crate) fn load(db: &Connection) -> rusqlite::Result<Self> {
        db.prepare_cached("SELECT seq, hash FROM head")?
            .query_row([], |row| Ok(Self { seq: row.get(0)?, hash: row.get(1)? }))
    }

    pub(crate) fn save(&self, db: &Connection) -> rusqlite::Result<()> {
        db.prepare_cached("UPDATE head SET seq = ?, hash = ?")?.execute((self.seq, self.hash)).map(drop)
    }

    pub(crate) fn next_seq(&self) -> i64 {
        self.seq.saturating_add(1)
    }

    /// Returns the head after appending an event whose stored bytes are `body`.
    pub(crate) fn extended_by(&self, body: &[u8]) -> Self {
        Self { seq: self.next_seq(), hash: sha256(&[&self.hash, body]) }
    }
}

/// Returns the latest `log_pruned` event, or the default if the log has never been pruned.
pub(crate) fn last_pruning(db: &Connection) -> rusqlite::Result<LogPruned> {
    Ok(find_last_pruning(db)?.1)
}

/// Like [`last_pruning`], but also returns the event's own sequence number.
fn find_last_pruning(db: &Connection) -> rusqlite::Result<(u64, LogPruned)> {
    let mut select = db.prepare_cached(&format!(
        "SELECT body FROM events INDEXED BY events_by_kind WHERE {IS_RARE} AND kind = 'log_pruned' ORDER BY seq DESC LIMIT 1"
    ))?;
    let body: Option<Vec<u8>> = select.query_row([], |row| row.get(0)).optional()?;
    Ok(match body.and_then(|body| Event::decode(body.as_slice()).ok()) {
        Some(Event { seq, kind: Some(Kind::LogPruned(pruned)), .. }) => (seq, pruned),
        _ => Default::default(),
    })
}

/// Returns the SHA-256, in hex, of every column of the rows up to `through` whose sequence numbers are `wanted`.
pub(crate) fn digest(db: &Connection, through: i64, wanted: impl Fn(i64) -> bool) -> rusqlite::Result<String> {
    let mut select = db.prepare_cached(&format!("{ROWS} WHERE seq <= ? ORDER BY seq"))?;
    let mut rows = select.query([through])?;
    let mut digest = Sha256::default();
    while let Some(row) = rows.next()? {
        if !wanted(row.get(0)?) {
            continue;
        }
        for column in 0..row.as_ref().column_count() {
            let value = row.get_ref(column)?;
            let bytes = value.as_bytes().unwrap_or_default();
            // An integer is hashed as its value, and a text or blob as its length followed by its bytes.
            digest.update(&value.as_i64().map_or(bytes.len() as u64, i64::cast_unsigned).to_be_bytes());
            digest.update(bytes);
        }
    }
    Ok(hex::encode(digest.finish()))
}

/// The sequence number of a bad event and a description of what is wrong, if anything is.
type Problem = Option<(i64, String)>;

/// Verifies the chain from the last pruning up to `until`, or else up to the head that is stored when verification
/// starts. The chain must pass through `expected`.
pub(crate) fn verify(db: &Connection, expected: Option<Head>, until: Option<i64>) -> Result<VerifyResponse, Error> {
    let mut check = Verifier {
        db,
        expected,
        until,
        base: 0,
        pruning: Default::default(),
        verified: Head::default(),
        last: 0,
        recorded: None,
    };
    let found = match check.first_problem().map_err(Error::from) {
        Err(error) if error.is_damage() => {
            Some((check.verified.next_seq(), "cannot be read: a page of the log's file is damaged".into()))
        }
        found => found?,
    };
    let found = found.map(|(seq, what)| (seq.cast_unsigned(), format!("event {seq} {what}")));
    let base = check.base.cast_unsigned();
    let seq = check.verified.seq.cast_unsigned();
    let (pruning_seq, pruning) = check.pruning;
    // A problem found in events that were then pruned still counts.
    let problem = if pruning.problem.is_empty() { found } else { Some((pruning.broken_seq, pruning.problem)) };
    // Anyone who can write the log can append a `log_pruned` event to hide changes before it. Only an expected head
    // from that event or later proves that the pruning is genuine.
    if problem.is_none()
        && let Some(expected) = expected
        && expected.seq.cast_unsigned() < pruning_seq
    {
        return Err(Error::Pruned { seq: expected.seq.cast_unsigned(), earliest: pruning_seq });
    }
    Ok(VerifyResponse {
        intact: problem.is_none(),
        events: seq.saturating_sub(base),
        head_seq: seq,
        head_hash: hex::encode(check.verified.hash),
        broken_seq: problem.as_ref().map_or(0, |(seq, _)| *seq),
        problem: problem.map(|(_, what)| what).unwrap_or_default(),
        pruned_through_seq: base,
        ..VerifyResponse::default()
    })
}

struct Verifier<'a> {
    db: &'a Connection,
    /// The head that the chain must pass through. Cleared once it has been reached.
    expected: Option<Head>,
    until: Option<i64>,
    /// The sequence number after which verification began.
    base: i64,
    /// The last event that has been verified.
    verified: Head,
    /// The `log_pruned` event that verification began from, with its sequence number.
    pruning: (u64, LogPruned),
    /// The sequence number of the last row in the table.
    last: i64,
    /// The head according to the `head` table, if that is readable.
    recorded: Option<Head>,
}

impl Verifier<'_> {
    fn first_problem(&mut self) -> rusqlite::Result<Problem> {
        let mut has_begun = false;
        loop {
            // Retention runs concurrently. If it prunes past the verified head, start again from the new beginning.
            let _snapshot = self.db.unchecked_transaction()?;
            let pruning = find_last_pruning(self.db)?;
            if !has_begun || pruning.1.through_seq.cast_signed() > self.verified.seq {
                has_begun = true;
                self.pruning = pruning;
                if let problem @ Some(_) = self.begin()? {
                    return Ok(problem);
                }
            }
            let before = self.verified.seq;
            if let problem @ Some(_) = self.verify_next_rows()? {
                return Ok(problem);
            }
            if self.verified.seq == before {
                return Ok(self.check_end());
            }
        }
    }

    fn begin(&mut self) -> rusqlite::Result<Problem> {
        // Read both in one snapshot, or a concurrent append would look like an event past the head.
        self.last = self.db.query_row("SELECT coalesce(max(seq), 0) FROM events", [], |row| row.get(0))?;
        self.recorded = match Head::load(self.db) {
            Err(cause) if cause.sqlite_error().is_some() => return Err(cause),
            recorded => recorded.ok(),
        };
        let pruned = &self.pruning.1;
        if pruned.through_seq == 0 {
            return Ok(None);
        }
        self.base = pruned.through_seq.cast_signed();
        self.verified.seq = self.base;
        // An invalid hash needs no error here, because the next event then fails to verify.
        let _ = hex::decode_to_slice(&pruned.through_hash, &mut self.verified.hash);
        if digest(self.db, self.base, |_| true)? != pruned.spared_sha256 {
            return Ok(Some((
                self.base,
                "or an earlier one, among those that retention kept, was edited, added or removed".into(),
            )));
        }
        Ok(self.check_expected())
    }

    fn verify_next_rows(&mut self) -> rusqlite::Result<Problem> {
        let mut select = self.db.prepare_cached(&format!("{ROWS} WHERE seq BETWEEN ? AND ? ORDER BY seq LIMIT ?"))?;
        let from = if self.verified.seq == 0 { i64::MIN } else { self.verified.next_seq() };
        let mut rows = select.query((from, self.until.unwrap_or(self.last), ROWS_PER_READ))?;
        while let Some(row) = rows.next()? {
            match verify_row(&self.verified, row)? {
                Ok(next) if self.recorded.is_none_or(|recorded| next.seq <= recorded.seq) => self.verified = next,
                Ok(next) => return Ok(Some((next.seq, "lies past the recorded end of the log".into()))),
                Err(what) => return Ok(Some((self.verified.next_seq(), what))),
            }
            if let problem @ Some(_) = self.check_expected() {
                return Ok(problem);
            }
        }
        Ok(None)
    }

    fn check_expected(&mut self) -> Problem {
        let expected = self.expected.take_if(|expected| expected.seq == self.verified.seq)?;
        (expected.hash != self.verified.hash).then(|| {
            (expected.seq, "does not have the hash that was exported: it or an earlier one was rewritten".into())
        })
    }

    fn check_end(&self) -> Problem {
        let missing = self.verified.next_seq();
        match (self.recorded, self.expected) {
            _ if self.until.is_some() => None,
            (None, _) => Some((missing, "may be missing: the record of the log's end is gone or damaged".into())),
            (Some(Head { seq, .. }), _) if seq != self.verified.seq => {
                Some((missing, format!("is missing: the log was cut short, and ran to event {seq}")))
            }
            (Some(Head { seq, hash }), _) if hash != self.verified.hash => {
                Some((seq, "does not have the hash recorded for the end of the log".into()))
            }
            (_, Some(Head { seq, .. })) if seq >= missing => {
                Some((missing, format!("is missing: the log was cut short, and the export runs to event {seq}")))
            }
            _ => None,
        }
    }
}

/// Verifies that `row` follows `head`. Returns the new head, or what is wrong with the event.
fn verify_row(head: &Head, row: &Row<'_>) -> rusqlite::Result<Result<Head, String>> {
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
    let next = head.extended_by(body);
    if row.get_ref("hash")? != ValueRef::Blob(&next.hash) {
        return Ok(Err("was edited: its hash does not follow from its bytes and the event before".into()));
    }
    // These columns are not hashed, and editing one would hide the event from filtered reads. A kind from a later
    // version of agsh has no name to compare.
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
