//! The control API's methods for messages.

use std::sync::Arc;

use agsh_api::proto::{ChangeSendersRequest, InboxMessage, Receipt, SendRequest, Senders};

use crate::control::ControlApi;
use crate::error::ControlError;
use crate::log_readers::EventStream;
use crate::principal::{Principal, Scope, name_of};

impl ControlApi {
    pub fn inbox(&self, person: &Principal, follow: bool) -> Result<EventStream<InboxMessage>, ControlError> {
        person.needs(Scope::MessagesRead)?;
        let messages = Arc::clone(&self.0.messages);
        let user = name_of(person.uid)?;
        self.stream(person, async move |client| messages.send_messages(&client, &user, follow).await)
    }

    pub async fn acknowledge(&self, person: &Principal, ids: &[String]) -> Result<(), ControlError> {
        person.needs(Scope::MessagesRead)?;
        self.0.messages.acknowledge(person, ids).await
    }

    pub async fn send_to_run(&self, person: &Principal, request: SendRequest) -> Result<Receipt, ControlError> {
        person.needs(Scope::MessagesWrite)?;
        self.0.messages.send_to_run(person, request).await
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
        self.0.messages.change_senders(person, change).await
    }
}
