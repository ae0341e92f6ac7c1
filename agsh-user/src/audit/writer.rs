//! The one thread that writes the log. Appends that wait together share a transaction.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use prost::Message as _;
use rusqlite::{Connection, TransactionBehavior};
use tokio::sync::{mpsc, oneshot, watch};

use super::Error;
use super::chain::Head;
use super::counts::Counts;
use crate::error::lock;
use crate::proto::{self, Event, event::Kind};

/// Appends that may be queued, and so the most in one transaction. Further callers wait; nothing is dropped.
const QUEUE_LENGTH: usize = 256;
pub(super) const INSERT: &str = "INSERT INTO events (seq, run_id, uid, kind, body, hash) VALUES (?, ?, ?, ?, ?, ?)";

pub type Mark = (String, Option<u64>);

/// All of it is done, or none.
pub struct Change {
    /// With no number and no hash.
    events: Vec<Event>,
    marks: Vec<Mark>,
    cut: Option<(u64, BTreeSet<u64>)>,
}

impl Change {
    pub fn of(mut events: Vec<Event>, marks: Vec<Mark>) -> Self {
        for event in &mut events {
            event.seq = 0;
            event.hash.clear();
        }
        Self { events, marks, cut: None }
    }

    /// The events up to `through` go, but for those that are `spared`.
    pub fn cutting(self, through: u64, spared: BTreeSet<u64>) -> Self {
        Self { cut: Some((through, spared)), ..self }
    }

    pub fn events(&self) -> &[Event] {
        &self.events
    }
}

struct Append {
    change: Arc<Change>,
    done: oneshot::Sender<Result<(), String>>,
}

pub struct Writer {
    // Dropped in this order: closing the queue is what ends the thread.
    queue: mpsc::Sender<Append>,
    _thread: Joined,
}

/// Waits for the thread, so that the database is closed by the time that the log is dropped.
struct Joined(Option<JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        if let Some(thread) = self.0.take() {
            // A panic there has already been printed, and has failed every append since.
            let _ = thread.join();
        }
    }
}

impl Writer {
    /// Starts the thread, which tells `committed` the last sequence number after each commit.
    pub fn start(db: Connection, committed: watch::Sender<u64>, counts: Arc<Mutex<Counts>>) -> std::io::Result<Self> {
        let (queue, appends) = mpsc::channel(QUEUE_LENGTH);
        let thread =
            std::thread::Builder::new().name("log".into()).spawn(move || serve(db, appends, &committed, &counts))?;
        Ok(Self { queue, _thread: Joined(Some(thread)) })
    }

    pub async fn append(&self, change: Arc<Change>) -> Result<(), Error> {
        let stopped = || Error::Write("its writer has stopped".into());
        let (done, result) = oneshot::channel();
        self.queue.send(Append { change, done }).await.map_err(|_| stopped())?;
        result.await.map_err(|_| stopped())?.map_err(Error::Write)
    }
}

fn serve(
    mut db: Connection,
    mut appends: mpsc::Receiver<Append>,
    committed: &watch::Sender<u64>,
    counts: &Mutex<Counts>,
) {
    let mut group = Vec::new();
    while appends.blocking_recv_many(&mut group, QUEUE_LENGTH) > 0 {
        let result = commit(&mut db, &group).map_err(|cause| cause.to_string()).map(|head| {
            committed.send_replace(head.seq.cast_unsigned());
        });
        count(&mut lock(counts), &group, &result);
        for append in group.drain(..) {
            // The caller may have stopped waiting.
            let _ = append.done.send(result.clone());
        }
    }
}

fn count(counts: &mut Counts, group: &[Append], result: &Result<(), String>) {
    match (&counts.write_error, result) {
        (None, Err(cause)) => tracing::error!("cannot write the log, so calls and new runs are refused: {cause}"),
        (Some(_), Ok(())) => tracing::info!("the log can be written again"),
        _ => {}
    }
    counts.write_error = result.clone().err();
    counts.write_failures += u64::from(result.is_err());
    group
        .iter()
        .filter(|_| result.is_ok())
        .flat_map(|append| &append.change.events)
        .for_each(|event| counts.add(event));
}

/// Deletes the stretches between the events that stay.
fn cut(db: &Connection, through: u64, spared: &BTreeSet<u64>) -> rusqlite::Result<()> {
    let mut after = i64::MIN;
    for before in spared.iter().copied().chain([through + 1]).map(u64::cast_signed) {
        db.prepare_cached("DELETE FROM events WHERE seq > ? AND seq < ?")?.execute((after, before))?;
        after = before;
    }
    Ok(())
}

fn commit(db: &mut Connection, group: &[Append]) -> rusqlite::Result<Head> {
    let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
    // The head lives only in the database, so a failed commit has nothing to undo here. It comes from its
    // own row and not from the last event, so that writing on after a cut leaves the gap in sight.
    let mut head = Head::load(&transaction)?;
    for Append { change, .. } in group {
        change.cut.iter().try_for_each(|(through, spared)| cut(&transaction, *through, spared))?;
        head = insert(&transaction, head, &change.events)?;
        for (name, value) in &change.marks {
            match value {
                Some(value) => transaction
                    .prepare_cached("INSERT OR REPLACE INTO marks VALUES (?, ?)")?
                    .execute((name, value.cast_signed()))?,
                None => transaction.prepare_cached("DELETE FROM marks WHERE name = ?")?.execute([name])?,
            };
        }
    }
    head.save(&transaction)?;
    transaction.commit()?;
    Ok(head)
}

fn insert(db: &Connection, mut head: Head, events: &[Event]) -> rusqlite::Result<Head> {
    let mut insert = db.prepare_cached(INSERT)?;
    let (mut stamp, mut body) = (Event::default(), Vec::with_capacity(512));
    for event in events {
        // One message after another reads as one with the fields of both.
        stamp.seq = head.next_seq().cast_unsigned();
        stamp.time_unix_nano = if event.time_unix_nano == 0 { proto::now_unix_nano() } else { 0 };
        body.clear();
        stamp.encode_raw(&mut body);
        event.encode_raw(&mut body);
        head = head.then(&body);
        insert.execute((head.seq, &event.run_id, event.uid, event.kind.as_ref().map(Kind::name), &body, head.hash))?;
    }
    Ok(head)
}
