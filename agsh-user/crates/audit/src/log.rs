//! The handle through which the log is written and read.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use agsh_api::constants::MAX_EVENT_BYTES;
use agsh_api::proto::event::Kind;
use agsh_api::proto::{Event, LogPruned, VerifyResponse};
use agsh_api::rules;
use agsh_base::sync::lock;
use agsh_sys::clock;
use prost::Message as _;
use rusqlite::types::Value;
use rusqlite::{Connection, OptionalExtension as _, Row};
use tokio::sync::watch;

use crate::chain::{self, Head};
use crate::counts::Counts;
use crate::disk::{Reserve, Space};
use crate::error::Error;
use crate::filter::Filter;
use crate::index::Index;
use crate::schema::{COMMON_KINDS, IS_RARE, LAYOUT};
use crate::signatures::{self, PublicKey};
use crate::sqlite;
use crate::writer::{Capacity, Change, Mark, STARTS_WITH, Store, Writer};

/// The most events in a page.
pub(crate) const PAGE_EVENTS: usize = 256;
/// A page also ends with the event that takes it to this size. A stalled client keeps one page in memory.
pub(crate) const PAGE_BYTES: usize = 64 << 10;
/// The most idle read connections in the pool. Each has its own page cache and fds.
const IDLE_READERS: usize = 4;
/// The interval between attempts at a write that must not be lost.
pub const WRITE_RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How long an append waits for an unresponsive disk. Its events may still be written after the timeout.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);
const TOO_SLOW: Error = Error::Slow { seconds: WRITE_TIMEOUT.as_secs() };
/// How long a sync is delayed, so that several commits can share it. Commits must be synced within a second, and this
/// leaves most of that to the disk.
const SYNC_DELAY: Duration = Duration::from_millis(400);

/// How long an event may wait for another to share its commit.
const MAX_DEFERRAL: Duration = Duration::from_millis(20);

/// Refuses a bad event, so that it cannot fail the transaction that it would share with other callers'.
fn check(change: &Change) -> Result<(), Error> {
    for event in change.events() {
        let kind = event.kind.as_ref().ok_or(Error::NoKind)?.name();
        let bytes = event.encoded_len();
        if bytes > MAX_EVENT_BYTES {
            return Err(Error::TooLarge { kind, bytes });
        }
    }
    Ok(())
}

/// Removes from events anything that must not be logged.
pub trait Redact: Send + Sync {
    fn redact(&self, events: &mut [Event]);
}

/// A handle to the log. Methods that are not `async` may block on disk I/O.
#[derive(Clone)]
pub struct Log(Arc<Shared>, Option<Arc<dyn Redact>>);

struct Shared {
    path: PathBuf,
    open_reader: fn(&Path) -> rusqlite::Result<Connection>,
    /// An upper bound on the sequence numbers that have been pruned. It is raised before each pruning is committed.
    prune_watermark: AtomicU64,
    // Declared before `writer` so that it is dropped first. SQLite checkpoints the WAL on close only if the last
    // connection is writable.
    readers: Mutex<Vec<Connection>>,
    writer: Writer,
    committed: watch::Receiver<u64>,
    counts: Arc<Mutex<Counts>>,
    /// `None` until it is first used.
    index: Mutex<Option<Index>>,
}

impl Log {
    /// Opens the log at `path`, or creates it. A file that is not a log is refused and left untouched. If the disk is
    /// too full for writing, the log is opened read-only.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let failed = |cause: &dyn std::error::Error| LAYOUT.failure(path, cause);
        let reserve = Reserve::beside(path);
        let (db, capacity) = open_store(path, &reserve)?;
        let open_reader =
            if let Capacity::None(_) = capacity { sqlite::open_reader_on_full_disk } else { sqlite::open_reader };
        let last: i64 = db
            .query_row("SELECT coalesce(max(seq), 0) FROM events", [], |row| row.get(0))
            .map_err(|cause| failed(&cause))?;
        let prune_watermark = chain::last_pruning(&db).map_or(0, |pruned| pruned.through_seq).into();
        let (announce, committed) = watch::channel(u64::try_from(last).unwrap_or(0));
        let counts = Arc::default();
        let store = Store::new(db, reserve, capacity, Arc::clone(&counts));
        let writer = Writer::start(store, announce).map_err(|cause| failed(&cause))?;
        let readers = Mutex::default();
        let shared = Shared {
            path: path.into(),
            open_reader,
            prune_watermark,
            readers,
            writer,
            committed,
            counts,
            index: Mutex::default(),
        };
        Ok(Self(Arc::new(shared), None))
    }

    /// Returns a handle that passes every event through `redactor` before it is hashed or stored.
    pub fn redacted_by(self, redactor: Arc<dyn Redact>) -> Self {
        Self(self.0, Some(redactor))
    }

    /// Redacts `events`, and bundles them with `marks` for [`Self::commit`].
    pub fn change(&self, mut events: Vec<Event>, marks: Vec<Mark>) -> Arc<Change> {
        if let Some(redactor) = &self.1 {
            redactor.redact(&mut events);
        }
        for event in &mut events {
            event.rule_id = event.kind.as_ref().and_then(Kind::rule).map(rules::id).unwrap_or_default();
        }
        Change::of(events, marks).into()
    }

    /// Appends `events` consecutively and atomically, and returns once they are committed. Each gets a sequence number,
    /// and the current time if it has none.
    pub async fn append(&self, events: Vec<Event>) -> Result<(), Error> {
        self.append_with(events, Vec::new()).await
    }

    /// Like [`Self::append`], but also sets or deletes marks in the same transaction.
    pub async fn append_with(&self, events: Vec<Event>, marks: Vec<Mark>) -> Result<(), Error> {
        tokio::time::timeout(WRITE_TIMEOUT, self.commit(&self.change(events, marks))).await.unwrap_or(Err(TOO_SLOW))
    }

    /// Gives `event` its place in the log and does `work`, whose last step should be an append. The two then share one
    /// commit, unless the work takes long. No later append succeeds without `event`. After an error, no work was done.
    pub async fn append_during<T>(&self, event: Event, work: impl Future<Output = T>) -> Result<T, Error> {
        let change = self.change(vec![Event { time_unix_nano: clock::now_unix_nano(), ..event }], Vec::new());
        check(&change)?;
        self.0.writer.defer(change);
        let flush = async {
            tokio::time::sleep(MAX_DEFERRAL).await;
            let _ = self.append(Vec::new()).await;
            std::future::pending().await
        };
        tokio::select! {
            biased;
            done = work => Ok(done),
            never = flush => never,
        }
    }

    /// Commits `change`, with no timeout. After an error nothing has been written, so the call can be retried.
    pub async fn commit(&self, change: &Arc<Change>) -> Result<(), Error> {
        check(change)?;
        self.0.writer.append(Arc::clone(change)).await
    }

    /// Like [`Self::append_with`], but retries until it succeeds.
    pub async fn append_with_retry(&self, events: Vec<Event>, marks: Vec<Mark>) {
        self.commit_with_retry(&self.change(events, marks)).await;
    }

    async fn commit_with_retry(&self, change: &Arc<Change>) {
        while self.commit(change).await.is_err() {
            tokio::time::sleep(WRITE_RETRY_INTERVAL).await;
        }
    }

    /// Appends an event for something that has already happened. If the write fails or times out, this returns the
    /// error and keeps retrying in the background.
    pub async fn append_eventually(&self, event: Event) -> Result<(), Error> {
        let event = Event { time_unix_nano: clock::now_unix_nano(), ..event };
        let change = self.change(vec![event], Vec::new());
        let log = self.clone();
        let own = Arc::clone(&change);
        let mut first_try = Box::pin(async move { log.commit(&own).await });
        let appended = tokio::time::timeout(WRITE_TIMEOUT, &mut first_try).await.unwrap_or(Err(TOO_SLOW));
        if let Err(error @ (Error::Write(_) | Error::Slow { .. })) = &appended {
            let log = self.clone();
            let is_under_way = matches!(error, Error::Slow { .. });
            tokio::spawn(async move {
                if !is_under_way || matches!(first_try.await, Err(Error::Write(_))) {
                    log.commit_with_retry(&change).await;
                }
            });
        }
        appended
    }

    /// Syncs the log, so that everything committed so far survives a power failure.
    pub fn sync(&self) -> std::io::Result<()> {
        // Syncing the WAL is enough, since SQLite syncs what it checkpoints. Opening the WAL here is safe: SQLite holds
        // no POSIX lock on it that closing our fd would release.
        let mut wal = self.0.path.clone().into_os_string();
        wal.push("-wal");
        std::fs::File::open(wal)?.sync_data()
    }

    /// Syncs every commit within a second, until the future is dropped.
    pub async fn keep_synced(self) {
        let mut committed = self.committed();
        let mut has_failed = false;
        loop {
            tokio::time::sleep(SYNC_DELAY).await;
            committed.mark_unchanged();
            let log = self.clone();
            let Ok(synced) = tokio::task::spawn_blocking(move || log.sync()).await else { return };
            if !has_failed && let Err(error) = &synced {
                tracing::error!("cannot sync the log, so a power cut could take its latest events: {error}");
            }
            has_failed = synced.is_err();
            if !has_failed && committed.changed().await.is_err() {
                return;
            }
        }
    }

    pub fn space(&self) -> std::io::Result<Space> {
        Space::around(&self.0.path)
    }

    /// Frees the page caches of idle read connections.
    pub fn release_memory(&self) {
        for db in lock(&self.0.readers).iter() {
            let _ = db.execute_batch("PRAGMA shrink_memory");
        }
        if let Ok(index) = self.0.index.try_lock() {
            index.iter().for_each(Index::release_memory);
        }
    }

    pub(crate) fn index(&self) -> &Mutex<Option<Index>> {
        &self.0.index
    }

    pub(crate) fn index_path(&self) -> PathBuf {
        self.0.path.with_file_name("search-index.sqlite")
    }

    pub(super) fn prune_watermark(&self) -> u64 {
        self.0.prune_watermark.load(Ordering::SeqCst)
    }

    /// Whether the log is currently unable to record calls and new runs.
    pub fn is_unwritable(&self) -> bool {
        lock(&self.0.counts).write_error.is_some()
    }

    pub fn counts(&self) -> Counts {
        lock(&self.0.counts).clone()
    }

    /// Returns the size of the database pages that are in use. Pages freed by retention are reused, and not counted.
    pub fn bytes(&self) -> Result<u64, Error> {
        let sql = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
        self.with_reader(|db| Ok(db.prepare_cached(sql)?.query_row([], |row| row.get::<_, i64>(0))?.cast_unsigned()))
    }

    /// Returns the latest `log_pruned` event, or the default if the log has never been pruned.
    pub fn last_pruning(&self) -> Result<LogPruned, Error> {
        self.with_reader(|db| Ok(chain::last_pruning(db)?))
    }

    /// Fills in the hashes in `pruned` that keep the log verifiable after the events up to `through_seq`, except for
    /// `spared`, are deleted. Those events are verified one last time, so that pruning cannot hide an edit.
    pub fn attest(&self, pruned: &mut LogPruned, spared: &BTreeSet<u64>) -> Result<(), Error> {
        let db = (self.0.open_reader)(&self.0.path)?;
        let through = pruned.through_seq.cast_signed();
        let report = chain::verify(&db, None, Some(through))?;
        // The row is already gone if this pruning deletes only events that an earlier one spared. The chain's start
        // then stays the same.
        let stored = db.query_row("SELECT hash FROM events WHERE seq = ?", [through], |row| row.get::<_, Vec<u8>>(0));
        if let Some(hash) = stored.optional()? {
            pruned.through_hash = hex::encode(hash);
        }
        pruned.problem = report.problem;
        pruned.broken_seq = report.broken_seq;
        pruned.spared_sha256 = chain::digest(&db, through, |seq| spared.contains(&seq.cast_unsigned()))?;
        Ok(())
    }

    /// Deletes the events up to `pruned.through_seq`, except for `spared`, and logs `pruned` in the same transaction.
    pub async fn prune(&self, pruned: LogPruned, spared: BTreeSet<u64>) -> Result<(), Error> {
        let through = pruned.through_seq;
        self.0.prune_watermark.fetch_max(through, Ordering::SeqCst);
        let events = vec![Event { kind: Some(Kind::LogPruned(pruned)), ..Event::default() }];
        self.0.writer.append(Change::of(events, Vec::new()).with_pruning(through, spared).into()).await
    }

    /// Returns a watch on the sequence number of the last committed event.
    pub fn committed(&self) -> watch::Receiver<u64> {
        self.0.committed.clone()
    }

    /// The value of a mark, or 0 if there is none.
    pub fn mark(&self, name: &str) -> Result<u64, Error> {
        Ok(self.marks(name)?.remove("").unwrap_or(0))
    }

    /// Returns the marks whose names start with `prefix`, keyed by the rest of the name. A corrupt table reads as
    /// empty. That cannot cause duplicate events, because nothing can be logged then either.
    pub fn marks(&self, prefix: &str) -> Result<BTreeMap<String, u64>, Error> {
        let marks = self.with_reader(|db| {
            let sql = format!("SELECT substr(name, length(?1) + 1), value FROM marks WHERE {STARTS_WITH}");
            let mut select = db.prepare_cached(&sql)?;
            let rows = select.query_map([prefix], |row| Ok((row.get(0)?, row.get::<_, i64>(1)?.cast_unsigned())))?;
            Ok(rows.collect::<Result<_, _>>()?)
        });
        match marks {
            Err(error) if error.is_damage() => Ok(BTreeMap::new()),
            marks => marks,
        }
    }

    /// The event with this number, unless retention has dropped it.
    pub fn event(&self, seq: u64) -> Result<Option<Event>, Error> {
        Ok(self.scan(&mut Filter { from_seq: seq, ..Filter::default() }, seq)?.pop())
    }

    /// Like [`Self::page`], but filters only by run, user and kind, and does not use the search index.
    pub(crate) fn scan(&self, cursor: &mut Filter, through: u64) -> Result<Vec<Event>, Error> {
        let (sql, values) = query(cursor, through);
        // Without a filter the page's length is known. Preallocate it, since the broker's allocator would copy and wipe
        // the vector each time that it grows.
        let ahead = usize::try_from(through.saturating_sub(cursor.from_seq)).unwrap_or(usize::MAX);
        let most = if cursor.run_id.is_none() && cursor.kinds.is_empty() { ahead.min(PAGE_EVENTS - 1) + 1 } else { 0 };
        self.with_reader(|db| {
            let mut select = db.prepare_cached(&sql)?;
            let mut rows = select.query(rusqlite::params_from_iter(values))?;
            let mut events = Vec::with_capacity(most);
            let mut bytes = 0;
            loop {
                let row = match rows.next().map_err(Error::from) {
                    Ok(Some(row)) => row,
                    Ok(None) => break,
                    Err(error) if error.is_damage() && !events.is_empty() => return Ok(events),
                    // A database page is corrupt. Without a filter, the unreadable event must be the next one.
                    Err(error) if error.is_damage() && cursor.takes_all() => {
                        return Err(Error::Damaged { seq: cursor.from_seq });
                    }
                    Err(error) => return Err(error),
                };
                let event = match decode(row) {
                    Ok(event) => event,
                    Err(error) if events.is_empty() => return Err(error),
                    // Return the good events first. The next call reports the error.
                    Err(_) => return Ok(events),
                };
                cursor.from_seq = event.seq + 1;
                bytes += row.get_ref(1)?.as_blob().map_or(0, <[u8]>::len) + event.hash.len();
                events.push(event);
                if events.len() == PAGE_EVENTS || bytes >= PAGE_BYTES {
                    return Ok(events);
                }
            }
            cursor.from_seq = cursor.from_seq.max(through.saturating_add(1));
            Ok(events)
        })
    }

    /// Calls `visit` on the events up to `through` that match `filter`, newest first, until it returns false. A corrupt
    /// event is an error only if `filter` names a run, so that one bad event does not break a list of all runs.
    pub fn visit_newest_first(
        &self,
        filter: &Filter,
        through: u64,
        mut visit: impl FnMut(Event) -> bool,
    ) -> Result<(), Error> {
        let (sql, values) = query(filter, through);
        self.with_reader(|db| {
            let mut select = db.prepare_cached(&(sql + " DESC"))?;
            let mut rows = select.query(rusqlite::params_from_iter(values))?;
            while let Some(row) = rows.next()? {
                let wants_more = match decode(row) {
                    Err(Error::Damaged { .. }) if filter.run_id.is_none() => true,
                    event => visit(event?),
                };
                if !wants_more {
                    break;
                }
            }
            Ok(())
        })
    }

    /// A run's latest event of one kind.
    pub fn last(&self, run_id: &str, kind: &str) -> Result<Option<Event>, Error> {
        let kinds = vec![kind.into()];
        let mut last = None;
        self.visit_newest_first(
            &Filter { run_id: Some(run_id.into()), kinds, ..Filter::default() },
            u64::MAX,
            |event| {
                last = Some(event);
                false
            },
        )?;
        Ok(last)
    }

    /// Verifies the whole chain, and reports the first event that was edited, removed or moved. `expected` is the
    /// sequence number and hash of an event that the chain must contain. With a `key`, the signatures are checked too.
    pub fn verify(&self, expected: Option<(u64, [u8; 32])>, key: Option<&PublicKey>) -> Result<VerifyResponse, Error> {
        let expected = expected.map(|(seq, hash)| Head { seq: i64::try_from(seq).unwrap_or(i64::MAX), hash });
        // Use a new connection, because cached pages would hide an edit that was made to the file without SQLite.
        let db = (self.0.open_reader)(&self.0.path)?;
        let report = chain::verify(&db, expected, None)?;
        match key {
            Some(key) => signatures::verify(&db, key, report),
            None => Ok(report),
        }
    }

    fn with_reader<T>(&self, read: impl FnOnce(&Connection) -> Result<T, Error>) -> Result<T, Error> {
        let pooled = lock(&self.0.readers).pop();
        let db = match pooled {
            Some(db) => db,
            None => (self.0.open_reader)(&self.0.path)?,
        };
        let result = read(&db);
        let mut idle = lock(&self.0.readers);
        if idle.len() < IDLE_READERS {
            idle.push(db);
        }
        result
    }
}

/// Opens the database. Even that needs a little disk space, for the WAL index, so on a full disk this releases the
/// reserve and, failing that, opens the log read-only.
fn open_store(path: &Path, reserve: &Reserve) -> Result<(Connection, Capacity), sqlite::Error> {
    let cause = match sqlite::open(path, &LAYOUT) {
        Err(sqlite::Error::NoRoom { .. }) => "its disk is full or failing".to_owned(),
        opened => return Ok((opened?, Capacity::Enough)),
    };
    reserve.release();
    match sqlite::open(path, &LAYOUT) {
        // Another process may have taken the freed space at once, or the file system may reserve it for root.
        Err(sqlite::Error::NoRoom { .. }) if path.metadata().is_ok_and(|file| file.len() > 0) => {
            let db = sqlite::open_reader_on_full_disk(path).map_err(|cause| LAYOUT.failure(path, &cause))?;
            sqlite::check_format(&db, path, &LAYOUT)?;
            Ok((db, Capacity::None(cause)))
        }
        opened => Ok((opened?, Capacity::Reserve(cause))),
    }
}

fn query(filter: &Filter, through: u64) -> (String, Vec<Value>) {
    // Choose the index explicitly. Without statistics, SQLite cannot know that a run is far more selective than a kind,
    // and a kind than a user. With several kinds, their index would make each page sort the rest of the log.
    let source = match (&filter.run_id, filter.kinds.as_slice()) {
        (Some(_), _) => "INDEXED BY events_by_run WHERE".into(),
        (None, [kind]) if !COMMON_KINDS.contains(&kind.as_str()) => {
            format!("INDEXED BY events_by_kind WHERE {IS_RARE} AND")
        }
        _ => String::from("WHERE"),
    };
    let mut sql = format!("SELECT seq, body, hash FROM events {source} seq BETWEEN ? AND ?");
    let mut values =
        Vec::from([filter.from_seq, through].map(|seq| Value::from(i64::try_from(seq).unwrap_or(i64::MAX))));
    if let Some(run_id) = &filter.run_id {
        sql += " AND run_id = ?";
        values.push(run_id.clone().into());
    }
    if let Some(uid) = filter.uid {
        sql += " AND uid = ?";
        values.push(uid.into());
    }
    if !filter.kinds.is_empty() {
        sql += " AND kind IN (?";
        sql += &",?".repeat(filter.kinds.len() - 1);
        sql += ")";
        values.extend(filter.kinds.iter().cloned().map(Value::from));
    }
    (sql + " ORDER BY seq", values)
}

fn decode(row: &Row<'_>) -> Result<Event, Error> {
    let seq = row.get::<_, i64>(0)?.cast_unsigned();
    let event = row.get_ref(1)?.as_blob().ok().and_then(|body| Event::decode(body).ok());
    // Readers resume from an event's own sequence number, so one that differs from its row's would make them skip or
    // repeat events.
    let event = event.filter(|event| event.seq == seq).ok_or(Error::Damaged { seq })?;
    let hash = row.get_ref(2)?.as_blob().map_err(|_| Error::Damaged { seq })?;
    Ok(Event { hash: agsh_base::hash::to_hex(hash), ..event })
}
