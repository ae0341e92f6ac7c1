//! The broker's requests to the enforcer. Their answers come in its batches.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use agsh_base::sync::lock;
use agsh_ipc::batch::{Change, FromBroker};
use agsh_ipc::run::RunId;
use agsh_verbs::EventSync;
use tokio::sync::{mpsc, oneshot};

/// How long a call waits for the kernel's events before it answers without them.
const SYNC_TIMEOUT: Duration = Duration::from_secs(10);
/// A change of grants can take compiling several tables.
const REGRANT_TIMEOUT: Duration = Duration::from_mins(1);

type Answer = Result<(), String>;

pub(crate) struct EnforcerClient {
    pub outbox: mpsc::UnboundedSender<FromBroker>,
    waiting: Mutex<BTreeMap<u64, oneshot::Sender<Answer>>>,
}

impl EnforcerClient {
    pub(crate) fn new(outbox: mpsc::UnboundedSender<FromBroker>) -> Self {
        Self { outbox, waiting: Mutex::default() }
    }

    /// Returns once the kernel has the change, and the runs that it touches know of it.
    pub(crate) async fn regrant(&self, run: RunId, change: Change) -> Answer {
        self.request(|number| FromBroker::Regrant { number, run, change }, REGRANT_TIMEOUT).await
    }

    /// Waits until all that the kernel has reported so far of `run`, or of all runs, is in the log with the tally.
    /// Returns false if that took too long.
    pub(crate) async fn flush(&self, run: Option<RunId>) -> bool {
        self.request(|number| FromBroker::Sync { number, run }, SYNC_TIMEOUT).await.is_ok()
    }

    async fn request(&self, message: impl FnOnce(u64) -> FromBroker, timeout: Duration) -> Answer {
        // Random, so that the answer to an earlier broker is not taken for it.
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
