//! Sends the broker's requests to the enforcer, and matches them with the answers that arrive in its batches.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use agsh_base::sync::lock;
use agsh_ipc::batch::{Answer, Change, FromBroker};
use agsh_ipc::run::RunId;
use agsh_ipc::signing::Link;
use agsh_verbs::EventSync;
use tokio::sync::{mpsc, oneshot};

/// How long a call waits for the kernel's events before it returns without them.
const SYNC_TIMEOUT: Duration = Duration::from_secs(10);
/// This is long because a change of grants can require compiling several tables.
const REGRANT_TIMEOUT: Duration = Duration::from_mins(1);

pub(crate) struct EnforcerClient {
    pub outbox: mpsc::UnboundedSender<FromBroker>,
    waiting: Mutex<BTreeMap<u64, oneshot::Sender<Answer>>>,
}

impl EnforcerClient {
    pub(crate) fn new(outbox: mpsc::UnboundedSender<FromBroker>) -> Self {
        Self { outbox, waiting: Mutex::default() }
    }

    /// Changes a run's grants. Returns once the kernel enforces the change and the affected runs have their new grants.
    pub(crate) async fn regrant(&self, run: RunId, change: Change) -> Result<(), String> {
        self.request(|number| FromBroker::Regrant { number, run, change }, REGRANT_TIMEOUT).await.map(drop)
    }

    /// Returns once the signature is in the log.
    pub(crate) async fn sign_head(&self, head: Link, is_pruned: bool) -> Result<(), String> {
        self.request(|number| FromBroker::SignHead { number, head, is_pruned }, SYNC_TIMEOUT).await.map(drop)
    }

    /// Returns what [`FromBroker::SignStatement`] is answered with.
    pub(crate) async fn sign_statement(&self, statement: String) -> Answer {
        self.request(|number| FromBroker::SignStatement { number, statement }, SYNC_TIMEOUT).await
    }

    /// Waits until the log has every event and counter that the kernel has reported so far for `run`, or for all runs
    /// if that is `None`. Returns false on a timeout.
    pub(crate) async fn flush(&self, run: Option<RunId>) -> bool {
        self.request(|number| FromBroker::Sync { number, run }, SYNC_TIMEOUT).await.is_ok()
    }

    async fn request(&self, message: impl FnOnce(u64) -> FromBroker, timeout: Duration) -> Answer {
        // The number is random, so that an answer meant for an earlier broker cannot be mistaken for this one's.
        let number = getrandom::u64().map_err(|error| error.to_string())?;
        let (answer, answered) = oneshot::channel();
        self.register_waiter(number, answer);
        self.outbox.send(message(number)).map_err(|_| "the enforcer has stopped")?;
        match tokio::time::timeout(timeout, answered).await {
            Ok(Ok(answer)) => answer,
            _ => Err(format!(
                "the enforcer has not answered in {} s; the change may still take effect",
                timeout.as_secs()
            )),
        }
    }

    fn register_waiter(&self, number: u64, answer: oneshot::Sender<Answer>) {
        let mut waiting = lock(&self.waiting);
        waiting.retain(|_, waiter| !waiter.is_closed());
        waiting.insert(number, answer);
    }

    /// Wakes the callers that wait for these answers, each of which comes with the number of its request.
    pub(crate) fn deliver_answers(&self, answers: Vec<(u64, Answer)>) {
        for (number, answer) in answers {
            if let Some(waiter) = lock(&self.waiting).remove(&number) {
                let _ = waiter.send(answer);
            }
        }
    }
}

#[tonic::async_trait]
impl EventSync for EnforcerClient {
    async fn flush_events_of(&self, run: RunId) -> bool {
        self.flush(Some(run)).await
    }
}
