//! The single thread that writes the log. Appends that are queued together are committed in one transaction.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use agsh_api::proto::event::Kind;
use agsh_api::proto::{Container, Event};
use agsh_base::sync::lock;
use agsh_sys::clock;
use agsh_sys::container::CONTAINER;
use prost::Message as _;
use rusqlite::{Connection, TransactionBehavior};
use tokio::sync::{mpsc, oneshot, watch};

use crate::chain::Head;
use crate::counts::Counts;
use crate::disk::Reserve;
use crate::error::Error;
use crate::{kinds, sqlite};

/// The most queued appends, and so the most in one transaction. A full queue applies backpressure and drops nothing.
const QUEUE_LENGTH: usize = 256;
const REFILL_INTERVAL: Duration = Duration::from_secs(10);
pub(super) const INSERT: &str = "INSERT INTO events (seq, run_id, uid, kind, body, hash) VALUES (?, ?, ?, ?, ?, ?)";
/// An SQL prefix match on a mark's name that can use the index. It relies on names being ASCII.
pub(super) const STARTS_WITH: &str = "name >= ?1 AND name < ?1 || char(127)";

/// An update to a mark, which is a named integer stored with the log. `Some` sets the mark, and `None` deletes every
/// mark whose name has this prefix.
pub type Mark = (String, Option<u64>);

/// Events, mark updates and an optional pruning that are committed atomically.
pub struct Change {
    /// The events, without sequence numbers or hashes. The writer assigns those.
    events: Vec<Event>,
    marks: Vec<Mark>,
    pruning: Option<(u64, BTreeSet<u64>)>,
}

impl Change {
    pub(super) fn of(mut events: Vec<Event>, marks: Vec<Mark>) -> Self {
        for event in &mut events {
            event.seq = 0;
            event.hash.clear();
            event.container = CONTAINER.as_ref().map(|own| Container { name: own.name.clone(), id: own.id.clone() });
        }
        Self { events, marks, pruning: None }
    }

    /// Makes the change also delete the events up to `through`, except for those in `spared`.
    pub(super) fn with_pruning(self, through: u64, spared: BTreeSet<u64>) -> Self {
        Self { pruning: Some((through, spared)), ..self }
    }

    pub fn events(&self) -> &[Event] {
        &self.events
    }

    fn count_in(&self, counts: &mut Counts) {
        for event in &self.events {
            counts.add(event);
        }
    }

    fn kinds(&self) -> impl Iterator<Item = &Kind> {
        self.events.iter().filter_map(|event| event.kind.as_ref())
    }
}

struct Append {
    change: Arc<Change>,
    done: oneshot::Sender<Result<(), String>>,
}

pub(crate) struct Writer {
    // The order of the fields matters: dropping the queue ends the thread, which is then joined.
    queue: mpsc::Sender<Append>,
    /// The changes that go ahead of the next one from the queue, and do not wake the thread themselves.
    deferred: Arc<Mutex<Vec<Arc<Change>>>>,
    _thread: JoinOnDrop,
}

/// Joins the thread on drop, so that the database is closed once the log has been dropped.
struct JoinOnDrop(Option<JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        if let Some(thread) = self.0.take() {
            // A panic there has already been printed, and has failed every append since.
            let _ = thread.join();
        }
    }
}

impl Writer {
    /// Starts the thread. After each commit, it sends the last sequence number to `committed`.
    pub(crate) fn start(store: Store, committed: watch::Sender<u64>) -> std::io::Result<Self> {
        let (queue, appends) = mpsc::channel(QUEUE_LENGTH);
        let deferred = Arc::default();
        let shared = Arc::clone(&deferred);
        let thread =
            std::thread::Builder::new().name("log".into()).spawn(move || store.serve(appends, &shared, &committed))?;
        Ok(Self { queue, deferred, _thread: JoinOnDrop(Some(thread)) })
    }

    pub(crate) async fn append(&self, change: Arc<Change>) -> Result<(), Error> {
        let (done, result) = oneshot::channel();
        self.queue.send(Append { change, done }).await.map_err(|_| stopped())?;
        result.await.map_err(|_| stopped())?.map_err(Error::Write)
    }

    /// Has `change` committed together with the next append that succeeds, and ahead of it. It may use the reserve.
    pub(crate) fn defer(&self, change: Arc<Change>) {
        lock(&self.deferred).push(change);
    }
}

fn stopped() -> Error {
    Error::Write("its writer has stopped".into())
}

/// Which changes the disk has space for. The strings hold the error that showed the disk to be full.
#[derive(Clone)]
pub(crate) enum Capacity {
    Enough,
    /// The reserve has been released. Only events that may use the reserve are written.
    Reserve(String),
    /// The log could be opened only for reading.
    None(String),
}

/// The state of the writer thread.
pub(crate) struct Store {
    db: Connection,
    reserve: Reserve,
    capacity: Capacity,
    /// When to try again to refill the reserve. Set while the log is writable but the reserve is incomplete.
    next_refill: Option<Instant>,
    counts: Arc<Mutex<Counts>>,
}

impl Store {
    pub(crate) fn new(db: Connection, reserve: Reserve, capacity: Capacity, counts: Arc<Mutex<Counts>>) -> Self {
        Self { db, reserve, capacity, next_refill: None, counts }
    }

    fn serve(
        mut self,
        mut appends: mpsc::Receiver<Append>,
        deferred: &Mutex<Vec<Arc<Change>>>,
        committed: &watch::Sender<u64>,
    ) {
        if let Capacity::Enough = self.capacity
            && let Err(error) = self.reserve.fill()
        {
            tracing::warn!("cannot keep a whole reserve on the log's disk: {error}");
            self.next_refill = Some(Instant::now());
        }
        let (mut ahead, mut group) = (Vec::new(), Vec::new());

        while appends.blocking_recv_many(&mut group, QUEUE_LENGTH) > 0 {
            ahead.append(&mut lock(deferred));
            self.recheck_space();
            loop {
                let refused: Vec<_> = group.extract_if(.., |append| !self.has_space_for(&append.change)).collect();
                if !refused.is_empty()
                    && let Some(why) = self.shortage_cause()
                {
                    self.complete(refused, &Err(why));
                }
                if group.is_empty() {
                    break;
                }
                let changes = ahead.iter().chain(group.iter().map(|append| &append.change));
                match self.commit(&changes.map(Arc::as_ref).collect::<Vec<_>>()) {
                    Err(cause) if sqlite::is_out_of_space(&cause) && matches!(self.capacity, Capacity::Enough) => {
                        self.reserve.release();
                        self.capacity = Capacity::Reserve(cause.to_string());
                    }
                    Err(cause) => self.complete(group.drain(..), &Err(cause.to_string())),
                    Ok(head) => {
                        committed.send_replace(head.seq.cast_unsigned());
                        for change in ahead.drain(..) {
                            change.count_in(&mut lock(&self.counts));
                        }
                        self.complete(group.drain(..), &Ok(()));
                    }
                }
            }
        }
    }

    fn shortage_cause(&self) -> Option<String> {
        match &self.capacity {
            Capacity::Enough => None,
            Capacity::Reserve(why) | Capacity::None(why) => Some(why.clone()),
        }
    }

    fn has_space_for(&self, change: &Change) -> bool {
        match self.capacity {
            Capacity::Enough => true,
            Capacity::Reserve(_) => change.kinds().all(kinds::may_use_reserve),
            Capacity::None(_) => false,
        }
    }

    fn recheck_space(&mut self) {
        match self.capacity {
            Capacity::Enough => {
                if self.next_refill.is_some_and(|next| Instant::now() >= next) {
                    let is_filled = self.reserve.refill();
                    self.next_refill = if is_filled { None } else { Some(Instant::now() + REFILL_INTERVAL) };
                }
            }
            Capacity::Reserve(_) if self.reserve.refill() => {
                self.capacity = Capacity::Enough;
                self.next_refill = None;
            }
            Capacity::Reserve(_) => {
                // Pages that retention has freed count as space too, although the file does not shrink.
                let free = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size";
                let free = self.db.query_row(free, [], |row| row.get::<_, i64>(0)).unwrap_or(0).cast_unsigned();
                if free > self.reserve.bytes() {
                    // The WAL cannot grow, so checkpoint it to let SQLite reuse it from the start.
                    let _ = self.db.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], |_| Ok(()));
                    self.capacity = Capacity::Enough;
                    self.next_refill = Some(Instant::now());
                }
            }
            Capacity::None(_) => {
                let has_space = self.reserve.refill();
                lock(&self.counts).can_reopen |= has_space;
            }
        }
    }

    fn commit(&mut self, group: &[&Change]) -> rusqlite::Result<Head> {
        if !group.iter().flat_map(|change| change.kinds()).any(kinds::grants_rights) {
            return commit(&mut self.db, group);
        }
        self.db.pragma_update(None, "synchronous", "FULL")?;
        let head = commit(&mut self.db, group);
        // If this fails, later commits are only slower.
        let _ = self.db.pragma_update(None, "synchronous", "NORMAL");
        head
    }

    fn complete(&self, appends: impl IntoIterator<Item = Append>, result: &Result<(), String>) {
        let mut counts = lock(&self.counts);
        let error = result.clone().err().or_else(|| self.shortage_cause());
        match (&counts.write_error, &error) {
            (None, Some(cause)) => tracing::error!("cannot write the log, so calls and new runs are refused: {cause}"),
            (Some(_), None) => tracing::info!("the log can be written again"),
            _ => {}
        }
        counts.write_error = error;
        counts.write_failures += u64::from(result.is_err());
        for append in appends {
            if result.is_ok() {
                append.change.count_in(&mut counts);
            }
            // The caller may have stopped waiting.
            let _ = append.done.send(result.clone());
        }
    }
}

/// Deletes the events up to `through`, as the ranges between those in `spared`.
fn delete_pruned(db: &Connection, through: u64, spared: &BTreeSet<u64>) -> rusqlite::Result<()> {
    let mut after = i64::MIN;
    for before in spared.iter().copied().chain([through + 1]).map(u64::cast_signed) {
        db.prepare_cached("DELETE FROM events WHERE seq > ? AND seq < ?")?.execute((after, before))?;
        after = before;
    }
    Ok(())
}

fn commit(db: &mut Connection, group: &[&Change]) -> rusqlite::Result<Head> {
    let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
    // The head is kept only in the database, so a failed commit needs no rollback in memory. It is read from its own
    // row and not from the last event, so that a truncated log still shows a gap after further appends.
    let mut head = Head::load(&transaction)?;
    for change in group {
        if let Some((through, spared)) = &change.pruning {
            delete_pruned(&transaction, *through, spared)?;
        }
        head = insert(&transaction, head, &change.events)?;
        for (name, value) in &change.marks {
            match value {
                Some(value) => transaction
                    .prepare_cached("INSERT OR REPLACE INTO marks VALUES (?, ?)")?
                    .execute((name, value.cast_signed()))?,
                None => {
                    transaction.prepare_cached(&format!("DELETE FROM marks WHERE {STARTS_WITH}"))?.execute([name])?
                }
            };
        }
    }
    head.save(&transaction)?;
    transaction.commit()?;
    Ok(head)
}

fn insert(db: &Connection, mut head: Head, events: &[Event]) -> rusqlite::Result<Head> {
    let mut insert = db.prepare_cached(INSERT)?;
    let mut stamp = Event::default();
    let mut body = Vec::with_capacity(512);
    for event in events {
        // Concatenated protobuf messages decode as one merged message, so the event need not be cloned to stamp it.
        stamp.seq = head.next_seq().cast_unsigned();
        stamp.time_unix_nano = if event.time_unix_nano == 0 { clock::now_unix_nano() } else { 0 };
        body.clear();
        stamp.encode_raw(&mut body);
        event.encode_raw(&mut body);
        head = head.extended_by(&body);
        insert.execute((head.seq, &event.run_id, event.uid, event.kind.as_ref().map(Kind::name), &body, head.hash))?;
    }
    Ok(head)
}
