//! The calls of `agsh.v1`.

use std::pin::Pin;
use std::sync::Arc;

use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tokio_stream::{Stream, StreamExt as _};
use tonic::{Request, Response, Status};

use super::connection::person;
use super::quota::Quota;
use crate::audit::{self, Filter, Log};
use crate::broker::control::{Control, ControlError};
use crate::proto::event::Kind;
use crate::proto::{
    Event, KillRequest, KillResponse, ListRequest, ListResponse, TailRequest, VerifyRequest, VerifyResponse,
    audit_server::Audit, runs_server::Runs,
};
use crate::text;

/// A stream whose client has stopped reading holds a page of events and HTTP/2's send buffer.
pub const TAILS_PER_USER: usize = 64;
const TAILS: usize = 256;
/// Reads of the log at one time. Each takes a thread and a connection to the database.
const READS: usize = 4;
/// An error travels in a header, of which clients accept only a few kilobytes.
const QUOTED_CHARS: usize = 64;

pub struct AuditService {
    log: Log,
    broker: Arc<dyn Control>,
    tails: Quota,
    reads: Arc<Semaphore>,
    /// A check reads the whole log and anyone may ask for one, so they take turns.
    checks: Arc<Semaphore>,
}

impl AuditService {
    pub fn new(log: Log, broker: Arc<dyn Control>) -> Self {
        let tails = Quota::new(TAILS_PER_USER, TAILS);
        Self { log, broker, tails, reads: Semaphore::new(READS).into(), checks: Semaphore::new(1).into() }
    }
}

#[tonic::async_trait]
impl Audit for AuditService {
    type TailStream = Pin<Box<dyn Stream<Item = Result<Event, Status>> + Send>>;

    async fn tail(&self, request: Request<TailRequest>) -> Result<Response<Self::TailStream>, Status> {
        let person = person(&request)?;
        let TailRequest { from_seq, run_id, follow, kinds } = request.into_inner();
        let filter = Filter {
            from_seq,
            run_id: Some(run_id).filter(|id| !id.is_empty()),
            uid: (!person.reads_all).then_some(person.uid),
            kinds: known(kinds)?,
        };
        let share = self.tails.take(person.uid).ok_or_else(|| {
            Status::resource_exhausted(format!(
                "too many streams are open: the limit is {TAILS_PER_USER} for a user and {TAILS} in all"
            ))
        })?;
        self.broker.catch_up().await;
        let (client, events) = mpsc::channel(1);
        let (log, reads) = (self.log.clone(), self.reads.clone());
        tokio::spawn(async move {
            let result = tokio::select! {
                result = feed(&client, &log, &reads, filter, follow) => result,
                () = client.closed() => Ok(()),
            };
            if let Err(status) = result {
                let _ = client.send(Err(status)).await;
            }
        });
        Ok(Response::new(Box::pin(ReceiverStream::new(events).map(move |event| {
            let _held_by_the_stream = &share;
            event
        }))))
    }

    async fn verify(&self, _: Request<VerifyRequest>) -> Result<Response<VerifyResponse>, Status> {
        let log = self.log.clone();
        in_turn(&self.checks, move || log.verify()).await.map(Response::new)
    }
}

/// Sends the events that pass `cursor`. Old and new ones come the same way, from the database, so there is
/// no hand-over at which one could be missed or repeated.
async fn feed(
    client: &mpsc::Sender<Result<Event, Status>>,
    log: &Log,
    reads: &Arc<Semaphore>,
    mut cursor: Filter,
    follow: bool,
) -> Result<(), Status> {
    let mut committed = log.committed();
    loop {
        let through = *committed.borrow_and_update();
        while cursor.from_seq <= through {
            let (log, mut moved) = (log.clone(), cursor);
            let page;
            (page, cursor) = in_turn(reads, move || Ok((log.page(&mut moved, through)?, moved))).await?;
            for event in page {
                client.send(Ok(event)).await.map_err(|_| Status::cancelled("the client has gone"))?;
            }
        }
        if !follow {
            return Ok(());
        }
        committed.changed().await.map_err(|_| Status::unavailable("the log's writer has stopped"))?;
    }
}

/// Does blocking work on the log once `turns` has room. The turn lasts as long as the work, even if the
/// caller gives up first.
async fn in_turn<T: Send + 'static>(
    turns: &Arc<Semaphore>,
    work: impl FnOnce() -> Result<T, audit::Error> + Send + 'static,
) -> Result<T, Status> {
    let turn = turns.clone().acquire_owned().await.map_err(|cause| Status::internal(cause.to_string()))?;
    let task = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        work()
    });
    task.await.map_err(|cause| Status::internal(cause.to_string()))?.map_err(|error| {
        if error.is_damage() { Status::data_loss(error.to_string()) } else { Status::unavailable(error.to_string()) }
    })
}

fn known(mut kinds: Vec<String>) -> Result<Vec<String>, Status> {
    if let Some(unknown) = kinds.iter().find(|kind| !Kind::NAMES.contains(&kind.as_str())) {
        let (unknown, names) = (quoted(unknown), Kind::NAMES.join(", "));
        return Err(Status::invalid_argument(format!("{unknown} is not a kind of event; the kinds are {names}")));
    }
    kinds.sort();
    kinds.dedup();
    Ok(kinds)
}

fn quoted(input: &str) -> String {
    format!("`{}`", text::printable(&input.chars().take(QUOTED_CHARS).collect::<String>()))
}

pub struct RunsService(pub Arc<dyn Control>);

#[tonic::async_trait]
impl Runs for RunsService {
    async fn list(&self, request: Request<ListRequest>) -> Result<Response<ListResponse>, Status> {
        Ok(Response::new(ListResponse { runs: self.0.list(&person(&request)?) }))
    }

    async fn kill(&self, request: Request<KillRequest>) -> Result<Response<KillResponse>, Status> {
        let run_id = &request.get_ref().run_id;
        match self.0.kill(&person(&request)?, run_id).await {
            Ok(()) => Ok(Response::new(KillResponse {})),
            Err(ControlError::NotFound) => Err(Status::not_found(format!("you have no live run {}", quoted(run_id)))),
            Err(ControlError::Unavailable(why)) => Err(Status::unavailable(why)),
        }
    }
}
