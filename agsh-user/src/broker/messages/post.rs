//! A run's side of messages.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Party;
use crate::broker::Broker;
use crate::broker::control::ControlError;
use crate::broker::run::Run;
use crate::enforcer::messages::RunId;
use crate::proto::{InboxMessage, Receipt};
use crate::verbs::{Failure, Post};

/// One read ends at this many messages, or with the one that takes it past this size. It then fits a result whole.
const READ_MESSAGES: usize = 32;
const READ_BYTES: u64 = 16 << 10;

impl From<ControlError> for Failure {
    fn from(error: ControlError) -> Self {
        Self::Error(error.to_string())
    }
}

impl Broker {
    fn caller(&self, id: RunId) -> Result<Arc<Run>, Failure> {
        self.find(|run| run.id == id).ok_or_else(|| Failure::Error("the run has ended".into()))
    }

    async fn take_now(&self, run: &Run) -> Result<(Vec<InboxMessage>, usize), ControlError> {
        let (store, id) = (&self.messages.store, run.record().id.to_string());
        let _turn = self.messages.turn.lock().await;
        let mut waiting = store.unread(&run.record().user)?;
        waiting.retain(|receipt| receipt.to_run_id == id);
        let mut bytes = 0;
        let has_room = |receipt: &&Receipt| {
            bytes += receipt.bytes;
            bytes - receipt.bytes < READ_BYTES
        };
        let (read, left) = waiting.split_at(waiting.iter().take(READ_MESSAGES).take_while(has_room).count());
        let messages = read.iter().filter_map(|receipt| store.message(receipt.clone()).transpose());
        let messages = messages.collect::<Result<_, _>>()?;
        self.discard(read, |kind| run.event(kind)).await?;
        Ok((messages, left.len()))
    }
}

#[tonic::async_trait]
impl Post for Broker {
    async fn send(
        &self,
        from: RunId,
        user: &str,
        run_id: &str,
        text: &str,
    ) -> Result<Result<Receipt, String>, Failure> {
        let run = self.caller(from)?;
        let from = Party { user: &run.record().user, run_id: &from.to_string() };
        match self.deliver(from, Party { user, run_id }, text, |kind| run.event(kind)).await {
            Err(ControlError::NotFound(why)) => Ok(Err(why)),
            sent => Ok(Ok(sent?)),
        }
    }

    async fn take(&self, run: RunId, patience: Duration) -> Result<(Vec<InboxMessage>, usize), Failure> {
        let (mut arrived, deadline) = (self.messages.arrived.subscribe(), Instant::now() + patience);
        loop {
            let (messages, left) = self.take_now(&*self.caller(run)?).await?;
            if !messages.is_empty() || tokio::time::timeout_at(deadline, arrived.changed()).await.is_err() {
                return Ok((messages, left));
            }
        }
    }
}
