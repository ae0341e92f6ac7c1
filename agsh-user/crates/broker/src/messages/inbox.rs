//! A person's side of messages.

use std::collections::BTreeSet;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{ChangeSendersRequest, InboxMessage, Receipt, SendRequest, Senders};
use agsh_base::error::Context as _;
use agsh_ipc::run::RunId;

use crate::control::{ControlApi, ControlError, event_of};
use crate::events::{EventStream, Sink};
use crate::messages::Party;
use crate::people::{Principal, Scope, name_of, uid_of};

/// As many as a manifest may list.
const MAX_SENDERS: usize = 256;

impl ControlApi {
    /// What was sent to the user, and what their runs ended without reading.
    fn waiting_for(&self, user: &str) -> Result<Vec<Receipt>, ControlError> {
        let mut unread = self.0.messages.store.unread(user)?;
        unread.retain(|message| !self.0.is_live(&message.to_run_id));
        Ok(unread)
    }

    pub fn inbox(&self, person: &Principal, follow: bool) -> Result<EventStream<InboxMessage>, ControlError> {
        person.needs(Scope::MessagesRead)?;
        let (control, user) = (self.clone(), name_of(person.uid)?);
        self.stream(person, async move |client| control.send_messages(&client, &user, follow).await)
    }

    async fn send_messages(&self, client: &Sink<InboxMessage>, user: &str, follow: bool) -> Result<(), ControlError> {
        let (mut arrived, mut sent) = (self.0.messages.arrived.subscribe(), BTreeSet::new());
        loop {
            let waiting = self.waiting_for(user)?;
            let before = std::mem::replace(&mut sent, waiting.iter().map(|receipt| receipt.id.clone()).collect());
            for receipt in waiting.into_iter().filter(|receipt| !before.contains(&receipt.id)) {
                if let Some(message) = self.0.messages.store.message(receipt)? {
                    client.send(Ok(message)).await.context("cannot send a message")?;
                }
            }
            if !follow {
                return Ok(());
            }
            arrived.changed().await.context("cannot follow the inbox")?;
        }
    }

    pub async fn acknowledge(&self, person: &Principal, ids: &[String]) -> Result<(), ControlError> {
        person.needs(Scope::MessagesRead)?;
        let _turn = self.0.messages.turn.lock().await;
        let mut read = self.waiting_for(&name_of(person.uid)?)?;
        read.retain(|receipt| ids.contains(&receipt.id));
        self.0.log_reading(&read, |kind| event_of(person.uid, kind)).await?;
        Ok(self.0.messages.store.remove(&read)?)
    }

    pub async fn send_to_run(&self, person: &Principal, request: SendRequest) -> Result<Receipt, ControlError> {
        person.needs(Scope::MessagesWrite)?;
        let id = RunId::parse(&request.run_id);
        let id = id.ok_or_else(|| ControlError::Invalid("a run's id is twelve hex digits".into()))?;
        let (user, run) = (name_of(person.uid)?, self.0.find(|run| run.id == id));
        let to = Party { user: run.as_ref().map_or("", |run| &run.record().user), run_id: &request.run_id };
        self.0.deliver(Party { user: &user, run_id: "" }, to, &request.text, |kind| event_of(person.uid, kind)).await
    }

    pub fn senders(&self, person: &Principal) -> Result<Senders, ControlError> {
        person.needs(Scope::MessagesRead)?;
        Ok(Senders { users: self.0.messages.store.senders(&name_of(person.uid)?)? })
    }

    pub async fn change_senders(
        &self,
        person: &Principal,
        change: ChangeSendersRequest,
    ) -> Result<Senders, ControlError> {
        person.needs(Scope::MessagesWrite)?;
        let (store, user) = (&self.0.messages.store, name_of(person.uid)?);
        let _turn = self.0.messages.turn.lock().await;
        let before = store.senders(&user)?;
        let mut users: BTreeSet<_> = before.iter().cloned().collect();
        for name in &change.allow {
            users.insert(name_of(uid_of(name)?)?);
        }
        for name in &change.block {
            // A user who is listed may have lost their account since.
            if !users.remove(name) {
                users.remove(&name_of(uid_of(name)?)?);
            }
        }
        if users.len() > MAX_SENDERS {
            return Err(ControlError::Exhausted(format!("an inbox can be open to {MAX_SENDERS} users")));
        }
        let senders = Senders { users: users.into_iter().collect() };
        if senders.users != before {
            self.0.log.append(vec![event_of(person.uid, Kind::InboxChanged(senders.clone()))]).await?;
            store.set_senders(&user, &senders.users)?;
        }
        Ok(senders)
    }
}
