//! A user's inbox: reading and sending messages, and choosing who may send to it.

use std::collections::BTreeSet;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{ChangeSendersRequest, InboxMessage, Receipt, SendRequest, Senders};
use agsh_base::error::Context as _;
use agsh_ipc::run::RunId;

use crate::error::ControlError;
use crate::log_entry::user_event;
use crate::log_readers::StreamSender;
use crate::messages::service::{Endpoint, Messages};
use crate::principal::{Principal, name_of, uid_of};

/// This matches the number of senders that a manifest may list.
const MAX_SENDERS: usize = 256;

impl Messages {
    /// Lists the unread messages that were sent to the user, or to runs of theirs that have ended.
    fn waiting_for(&self, user: &str) -> Result<Vec<Receipt>, ControlError> {
        let mut unread = self.store.unread(user)?;
        unread.retain(|message| !self.is_live(&message.to_run_id));
        Ok(unread)
    }

    pub(crate) async fn send_messages(
        &self,
        client: &StreamSender<InboxMessage>,
        user: &str,
        follow: bool,
    ) -> Result<(), ControlError> {
        let mut arrived = self.arrived.subscribe();
        let mut sent = BTreeSet::new();
        loop {
            let waiting = self.waiting_for(user)?;
            let before = std::mem::replace(&mut sent, waiting.iter().map(|receipt| receipt.id.clone()).collect());
            for receipt in waiting.into_iter().filter(|receipt| !before.contains(&receipt.id)) {
                if let Some(message) = self.store.message(receipt)? {
                    client.send(Ok(message)).await.context("cannot send a message")?;
                }
            }
            if !follow {
                return Ok(());
            }
            arrived.changed().await.context("cannot follow the inbox")?;
        }
    }

    pub(crate) async fn acknowledge(&self, principal: &Principal, ids: &[String]) -> Result<(), ControlError> {
        let _guard = self.write_lock.lock().await;
        let mut read = self.waiting_for(&name_of(principal.uid)?)?;
        read.retain(|receipt| ids.contains(&receipt.id));
        self.log_reading(&read, |kind| user_event(principal.uid, kind)).await?;
        Ok(self.store.remove(&read)?)
    }

    pub(crate) async fn send_to_run(
        &self,
        principal: &Principal,
        request: SendRequest,
    ) -> Result<Receipt, ControlError> {
        let id = RunId::parse(&request.run_id);
        let id = id.ok_or_else(|| ControlError::Invalid("a run's id is twelve hex digits".into()))?;
        let user = name_of(principal.uid)?;
        let run = self.runs.get(id);
        let to = Endpoint { user: run.as_ref().map_or("", |run| &run.record().user), run_id: &request.run_id };
        self.deliver(Endpoint { user: &user, run_id: "" }, to, &request.text, |kind| user_event(principal.uid, kind))
            .await
    }

    pub(crate) async fn change_senders(
        &self,
        principal: &Principal,
        change: ChangeSendersRequest,
    ) -> Result<Senders, ControlError> {
        let store = &self.store;
        let user = name_of(principal.uid)?;
        let _guard = self.write_lock.lock().await;
        let before = store.senders(&user)?;
        let mut users: BTreeSet<_> = before.iter().cloned().collect();
        for name in &change.allow {
            users.insert(name_of(uid_of(name)?)?);
        }
        for name in &change.block {
            // The name is tried as it is first, since a listed user's account may have been deleted.
            if !users.remove(name) {
                users.remove(&name_of(uid_of(name)?)?);
            }
        }
        if users.len() > MAX_SENDERS {
            return Err(ControlError::Exhausted(format!("an inbox can be open to {MAX_SENDERS} users")));
        }
        let senders = Senders { users: users.into_iter().collect() };
        if senders.users != before {
            self.log.append(vec![user_event(principal.uid, Kind::InboxChanged(senders.clone()))]).await?;
            store.set_senders(&user, &senders.users)?;
        }
        Ok(senders)
    }
}
