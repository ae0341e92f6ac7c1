//! The search index: for each segment of the log, the span of its times and the events that have each term.
//!
//! It is a file of its own, which is written behind the log and a whole segment at a time. So a commit costs no more for
//! it, and the file can be deleted at any time.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use agsh_api::proto::Event;
use rusqlite::{Connection, OptionalExtension as _};

use crate::filter::Filter;
use crate::sqlite::{self, Layout};
use crate::terms::{self, Term};

/// A search reads the unindexed end of the log, which is up to a segment, and looks each term up in every segment.
pub(crate) const SEGMENT_EVENTS: u64 = 4096;

const LAYOUT: Layout = Layout { what: "search index", tag: *b"agsi", format: 1, schema: SCHEMA, sync_and_wipe: false };

/// `offsets` has two bytes for each event: its place in the segment.
const SCHEMA: &str = "
    CREATE TABLE segments (id INTEGER PRIMARY KEY, last_hash TEXT NOT NULL, oldest INTEGER NOT NULL, newest INTEGER NOT NULL) STRICT;
    CREATE TABLE terms (segment INTEGER, term INTEGER, offsets BLOB NOT NULL, PRIMARY KEY (segment, term)) STRICT, WITHOUT ROWID;
";

/// The index of one segment, while its events are read.
pub(crate) struct Segment {
    pub id: u64,
    last_hash: String,
    oldest: i64,
    newest: i64,
    terms: BTreeMap<Term, Vec<u8>>,
}

impl Segment {
    pub(crate) fn new(id: u64) -> Self {
        Self { id, last_hash: String::new(), oldest: i64::MAX, newest: i64::MIN, terms: BTreeMap::new() }
    }

    pub(crate) fn last_seq(id: u64) -> u64 {
        id.saturating_mul(SEGMENT_EVENTS).saturating_add(SEGMENT_EVENTS - 1)
    }

    pub(crate) fn add(&mut self, event: Event) {
        let offset = u16::try_from(event.seq % SEGMENT_EVENTS).unwrap_or_default().to_le_bytes();
        for term in terms::of_event(&event) {
            let offsets = self.terms.entry(term).or_default();
            if !offsets.ends_with(&offset) {
                offsets.extend(offset);
            }
        }
        self.oldest = self.oldest.min(event.time_unix_nano);
        self.newest = self.newest.max(event.time_unix_nano);
        self.last_hash = event.hash;
    }
}

pub(crate) struct Index(Connection);

impl Index {
    /// Opens the index, or makes it anew. `hash_of` gives the hash of an event of the log. Segments that the log does not
    /// have, as after a power cut or a restore, are dropped.
    pub(crate) fn open(path: &Path, hash_of: impl Fn(u64) -> Option<String>) -> Option<Self> {
        let open = || {
            let index = Self(sqlite::open(path, &LAYOUT).ok()?);
            while let Some((id, hash)) = index.last().ok()? {
                if hash_of(Segment::last_seq(id)) == Some(hash) {
                    break;
                }
                index.remove(id, id).ok()?;
            }
            Some(index)
        };
        open().or_else(|| {
            Self::delete(path);
            open()
        })
    }

    pub(crate) fn delete(path: &Path) {
        for extension in ["sqlite", "sqlite-wal", "sqlite-shm"] {
            let _ = std::fs::remove_file(path.with_extension(extension));
        }
    }

    /// Returns the last segment's id, and the hash of its last event.
    pub(crate) fn last(&self) -> rusqlite::Result<Option<(u64, String)>> {
        let mut select = self.0.prepare_cached("SELECT id, last_hash FROM segments ORDER BY id DESC LIMIT 1")?;
        select.query_row([], |row| Ok((row.get::<_, i64>(0)?.cast_unsigned(), row.get(1)?))).optional()
    }

    pub(crate) fn insert(&self, Segment { id, last_hash, oldest, newest, terms }: Segment) -> rusqlite::Result<()> {
        let id = id.cast_signed();
        let transaction = self.0.unchecked_transaction()?;
        self.0.execute("INSERT INTO segments VALUES (?, ?, ?, ?)", (id, last_hash, oldest, newest))?;
        let mut insert = self.0.prepare_cached("INSERT INTO terms VALUES (?, ?, ?)")?;
        for (term, offsets) in terms {
            insert.execute((id, term, offsets))?;
        }
        transaction.commit()
    }

    pub(crate) fn remove(&self, first: u64, last: u64) -> rusqlite::Result<()> {
        let range = [first, last].map(u64::cast_signed);
        let transaction = self.0.unchecked_transaction()?;
        self.0.prepare_cached("DELETE FROM segments WHERE id BETWEEN ? AND ?")?.execute(range)?;
        self.0.prepare_cached("DELETE FROM terms WHERE segment BETWEEN ? AND ?")?.execute(range)?;
        transaction.commit()
    }

    pub(crate) fn release_memory(&self) {
        let _ = self.0.execute_batch("PRAGMA shrink_memory");
    }

    /// Says how to read on from `filter.from_seq`.
    pub(crate) fn plan(&self, filter: &Filter) -> rusqlite::Result<Step> {
        let id = filter.from_seq / SEGMENT_EVENTS;
        let mut select =
            self.0.prepare_cached("SELECT id, oldest, newest FROM segments WHERE id >= ? ORDER BY id LIMIT 1")?;
        let found = select.query_row([id.cast_signed()], |row| Ok((row.get::<_, i64>(0)?, row.get(1)?, row.get(2)?)));
        let Some((found, oldest, newest)) = found.optional()? else { return Ok(Step::Scan { through: u64::MAX }) };
        if found.cast_unsigned() > id {
            return Ok(Step::Scan { through: found.cast_unsigned() * SEGMENT_EVENTS - 1 });
        }
        let through = Segment::last_seq(id);
        if filter.time.as_ref().is_some_and(|time| time.start > newest || time.end <= oldest) {
            return Ok(Step::Fetch { seqs: BTreeSet::new(), through });
        }
        let mut common: Option<BTreeSet<u64>> = None;
        for group in filter.terms() {
            let mut seqs = BTreeSet::new();
            for term in group {
                let mut select = self.0.prepare_cached("SELECT offsets FROM terms WHERE segment = ? AND term = ?")?;
                let offsets: Vec<u8> =
                    select.query_row((found, term), |row| row.get(0)).optional()?.unwrap_or_default();
                let all = offsets
                    .as_chunks()
                    .0
                    .iter()
                    .map(|&offset| id * SEGMENT_EVENTS + u64::from(u16::from_le_bytes(offset)));
                seqs.extend(all.filter(|seq| {
                    *seq >= filter.from_seq && common.as_ref().is_none_or(|common| common.contains(seq))
                }));
            }
            if common.insert(seqs).is_empty() {
                break;
            }
        }
        Ok(common.map_or(Step::Scan { through }, |seqs| Step::Fetch { seqs, through }))
    }
}

/// How to find the wanted events up to `through`.
pub(crate) enum Step {
    Scan {
        through: u64,
    },
    /// They are among these.
    Fetch {
        seqs: BTreeSet<u64>,
        through: u64,
    },
}
