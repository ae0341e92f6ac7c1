//! Checks, logs and stores each message that is sent.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{Event, Receipt};
use agsh_audit::Log;
use agsh_audit::sqlite::Error;
use agsh_base::fairness::Throttle;
use agsh_base::text::quoted;
use agsh_ipc::run::RunId;
use agsh_stores::messages::Store;
use agsh_sys::clock;
use tokio::sync::{Mutex, watch};

use crate::error::ControlError;
use crate::random::random_hex;
use crate::run_table::RunTable;

/// A message is meant to be short, and must fit a gRPC request. Larger content belongs in a file.
const MAX_TEXT_BYTES: usize = 8 << 10;
/// Bounds what one user can make the broker store for another. It applies to each sender, so none can crowd out the
/// rest.
const MAX_UNREAD_PER_SENDER: usize = 256;
/// The rate limit from one user to another. Nobody at a terminal could read more.
const MAX_SENT_PER_MINUTE: u32 = 120;

pub(crate) struct Messages {
    pub log: Log,
    pub runs: Arc<RunTable>,
    pub store: Store,
    /// Held from validating a change until it is logged and stored.
    pub write_lock: Mutex<()>,
    /// Signalled whenever an inbox or a run may have new messages.
    pub arrived: watch::Sender<()>,
    rate: Throttle<(String, String)>,
}

/// The sender or the receiver of a message: one of a user's runs or, if `run_id` is empty, the user.
pub(crate) struct Endpoint<'a> {
    pub user: &'a str,
    pub run_id: &'a str,
}

impl Messages {
    pub(crate) fn open(state: &Path, log: &Log, runs: &Arc<RunTable>) -> Result<Self, Error> {
        Ok(Self {
            log: log.clone(),
            runs: Arc::clone(runs),
            store: Store::open(state)?,
            write_lock: Mutex::new(()),
            arrived: watch::Sender::new(()),
            rate: Throttle::new(MAX_SENT_PER_MINUTE),
        })
    }

    /// Whether `to` accepts messages from the user `from`.
    fn accepts_from(&self, to: &Endpoint<'_>, from: &str) -> Result<bool, ControlError> {
        if to.run_id.is_empty() {
            return Ok(self.store.senders(to.user)?.iter().any(|sender| sender == from));
        }
        let run = RunId::parse(to.run_id).and_then(|id| self.runs.find(|run| run.id == id && run.user == to.user));
        Ok(run.is_some_and(|run| run.record().sealed.messages_receive.iter().any(|sender| sender == from)))
    }

    /// Logs and stores a message, if its receiver accepts the sender. `event` builds an event that belongs to the
    /// sender.
    pub(crate) async fn deliver(
        &self,
        from: Endpoint<'_>,
        to: Endpoint<'_>,
        text: &str,
        event: impl FnOnce(Kind) -> Event,
    ) -> Result<Receipt, ControlError> {
        if text.is_empty() || text.len() > MAX_TEXT_BYTES {
            let bytes = text.len();
            return Err(ControlError::Invalid(format!("a message has 1 to {MAX_TEXT_BYTES} bytes, not {bytes}")));
        }
        let _guard = self.write_lock.lock().await;
        if !self.accepts_from(&to, from.user)? {
            return Err(ControlError::NotFound(not_accepted_message(&to, from.user)));
        }
        let unread = self.store.unread(to.user)?.iter().filter(|unread| unread.from_user == from.user).count();
        if unread >= MAX_UNREAD_PER_SENDER {
            return Err(ControlError::Exhausted(format!(
                "{} has {MAX_UNREAD_PER_SENDER} unread messages from {}, which is the limit; wait until some are read",
                to.user, from.user
            )));
        }
        if !self.rate.try_acquire((from.user.into(), to.user.into()), Instant::now()) {
            return Err(ControlError::Exhausted(format!(
                "a user may send another {MAX_SENT_PER_MINUTE} messages a minute"
            )));
        }
        let receipt = Receipt {
            id: random_hex::<8>()?,
            from_user: from.user.into(),
            from_run_id: from.run_id.into(),
            to_user: to.user.into(),
            // A run's own id is in lower case.
            to_run_id: to.run_id.to_ascii_lowercase(),
            bytes: text.len() as u64,
            sent_unix_nano: clock::now_unix_nano(),
        };
        self.log.append(vec![event(Kind::MessageSent(receipt.clone()))]).await?;
        self.store.add(&receipt, text)?;
        self.arrived.send_replace(());
        Ok(receipt)
    }

    /// Logs that messages were read. `event` builds an event that belongs to the receiver.
    pub(crate) async fn log_reading(
        &self,
        read: &[Receipt],
        event: impl Fn(Kind) -> Event,
    ) -> Result<(), ControlError> {
        Ok(self.log.append(read.iter().cloned().map(Kind::MessageRead).map(event).collect()).await?)
    }

    pub(crate) fn is_live(&self, run_id: &str) -> bool {
        RunId::parse(run_id).is_some_and(|id| self.runs.find(|run| run.id == id).is_some())
    }

    /// Cleans up after runs that have ended. The messages that they read are deleted, and the unread ones appear in
    /// their user's inbox.
    pub(crate) fn close_mailboxes(&self) {
        let delete_read = || {
            for run in self.store.served_runs()? {
                if !self.is_live(&run) {
                    self.store.mark_delivered(&run, &[])?;
                }
            }
            Ok::<_, rusqlite::Error>(())
        };
        if let Err(error) = delete_read() {
            tracing::warn!("cannot delete the messages that a run has read: {error}");
        }
        self.arrived.send_replace(());
    }
}

/// Returns the same error whether or not the receiver exists, so that sending cannot be used to discover another user's
/// runs.
fn not_accepted_message(to: &Endpoint<'_>, from: &str) -> String {
    if to.run_id.is_empty() {
        format!("the inbox of {} is not open to {from}; `agsh inbox allow {from}` opens it", quoted(to.user))
    } else {
        format!("there is no live run {} whose messages.receive lists {from}", quoted(to.run_id))
    }
}
