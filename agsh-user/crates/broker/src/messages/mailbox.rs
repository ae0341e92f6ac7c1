//! Serves the verbs with which a run sends and reads messages.

use std::time::Duration;

use agsh_api::proto::{InboxMessage, Receipt};
use agsh_ipc::run::RunId;
use agsh_verbs::{Failure, Mailbox};
use tokio::time::Instant;

use crate::error::ControlError;
use crate::messages::service::{Endpoint, Messages};
use crate::run::Run;

/// A read ends at `READ_MESSAGES` messages, or with the one that takes it past `READ_BYTES`, so that the verb's result
/// is never truncated.
const READ_MESSAGES: usize = 32;
const READ_BYTES: u64 = 16 << 10;

impl Messages {
    /// Returns the run's next messages, and how many more are waiting. A result can be lost on its way to the client,
    /// so the last delivery is kept until the next one, and `again` repeats it.
    async fn take_now(&self, run: &Run, again: bool) -> Result<(Vec<InboxMessage>, usize), ControlError> {
        let store = &self.store;
        let user = &run.record().user;
        let id = run.record().id.to_string();
        let for_this_run =
            |receipts: Vec<Receipt>| receipts.into_iter().filter(|receipt| receipt.to_run_id == id).collect::<Vec<_>>();
        let _guard = self.write_lock.lock().await;
        let mut waiting = for_this_run(store.unread(user)?);
        let read = if again {
            for_this_run(store.delivered(user)?)
        } else {
            waiting.drain(..count_for_one_read(&waiting)).collect()
        };
        if !again && !read.is_empty() {
            self.log_reading(&read, |kind| run.event(kind)).await?;
            store.mark_delivered(&id, &read)?;
        }
        let messages = read.into_iter().filter_map(|receipt| store.message(receipt).transpose());
        Ok((messages.collect::<Result<_, _>>()?, waiting.len()))
    }
}

/// Returns how many of the oldest messages in `waiting` one read takes.
fn count_for_one_read(waiting: &[Receipt]) -> usize {
    let mut count = 0;
    let mut bytes = 0;
    while count < waiting.len().min(READ_MESSAGES) && bytes < READ_BYTES {
        bytes += waiting[count].bytes;
        count += 1;
    }
    count
}

#[tonic::async_trait]
impl Mailbox for Messages {
    async fn send(
        &self,
        from: RunId,
        user: &str,
        run_id: &str,
        text: &str,
    ) -> Result<Result<Receipt, String>, Failure> {
        let run = self.runs.require_live(from)?;
        let from = Endpoint { user: &run.record().user, run_id: &from.to_string() };
        match self.deliver(from, Endpoint { user, run_id }, text, |kind| run.event(kind)).await {
            Err(ControlError::NotFound(why)) => Ok(Err(why)),
            sent => Ok(Ok(sent?)),
        }
    }

    async fn take(&self, run: RunId, again: bool, timeout: Duration) -> Result<(Vec<InboxMessage>, usize), Failure> {
        let mut arrived = self.arrived.subscribe();
        let deadline = Instant::now() + timeout;
        loop {
            let (messages, left) = self.take_now(&*self.runs.require_live(run)?, again).await?;
            if !messages.is_empty() || tokio::time::timeout_at(deadline, arrived.changed()).await.is_err() {
                return Ok((messages, left));
            }
        }
    }
}
