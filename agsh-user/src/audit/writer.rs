//! The one thread that writes the log. Appends that wait together share a transaction.

use std::thread::JoinHandle;

use prost::Message as _;
use rusqlite::{Connection, TransactionBehavior};
use tokio::sync::{mpsc, oneshot, watch};

use super::Error;
use super::chain::Head;
use crate::proto::{self, Event, event::Kind};

/// Appends that may be queued, and so the most in one transaction. Further callers wait; nothing is dropped.
const QUEUE_LENGTH: usize = 256;

pub type Mark = (String, Option<u64>);

struct Append {
    events: Vec<Event>,
    marks: Vec<Mark>,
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
    pub fn start(db: Connection, committed: watch::Sender<u64>) -> std::io::Result<Self> {
        let (queue, appends) = mpsc::channel(QUEUE_LENGTH);
        let thread = std::thread::Builder::new().name("log".into()).spawn(move || serve(db, appends, &committed))?;
        Ok(Self { queue, _thread: Joined(Some(thread)) })
    }

    pub async fn append(&self, events: Vec<Event>, marks: Vec<Mark>) -> Result<(), Error> {
        let stopped = || Error::Write("its writer has stopped".into());
        let (done, result) = oneshot::channel();
        self.queue.send(Append { events, marks, done }).await.map_err(|_| stopped())?;
        result.await.map_err(|_| stopped())?.map_err(Error::Write)
    }
}

fn serve(mut db: Connection, mut appends: mpsc::Receiver<Append>, committed: &watch::Sender<u64>) {
    let mut group = Vec::new();
    while appends.blocking_recv_many(&mut group, QUEUE_LENGTH) > 0 {
        let result = commit(&mut db, &mut group).map_err(|cause| cause.to_string()).map(|head| {
            committed.send_replace(head.seq.cast_unsigned());
        });
        for append in group.drain(..) {
            // The caller may have stopped waiting.
            let _ = append.done.send(result.clone());
        }
    }
}

fn commit(db: &mut Connection, group: &mut [Append]) -> rusqlite::Result<Head> {
    let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
    // The head lives only in the database, so a failed commit has nothing to undo here. It comes from its
    // own row and not from the last event, so that writing on after a cut leaves the gap in sight.
    let mut head = Head::load(&transaction)?;
    for append in group {
        for event in &mut append.events {
            head = insert(&transaction, &head, event)?;
        }
        for (name, value) in &append.marks {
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

fn insert(db: &Connection, head: &Head, event: &mut Event) -> rusqlite::Result<Head> {
    event.seq = head.next_seq().cast_unsigned();
    event.hash.clear();
    if event.time_unix_nano == 0 {
        event.time_unix_nano = proto::now_unix_nano();
    }
    let body = event.encode_to_vec();
    let next = head.then(&body);
    db.prepare_cached("INSERT INTO events (seq, run_id, uid, kind, body, hash) VALUES (?, ?, ?, ?, ?, ?)")?
        .execute((next.seq, &event.run_id, event.uid, event.kind.as_ref().map(Kind::name), &body, next.hash))?;
    Ok(next)
}
