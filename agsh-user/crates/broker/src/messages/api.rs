//! The control API's methods for messages.

use std::sync::Arc;

use agsh_api::proto::{ChangeSendersRequest, InboxMessage, Receipt, SendRequest, Senders};

use crate::control::ControlApi;
use crate::error::ControlError;
use crate::log_readers::EventStream;
use crate::principal::{Principal, Scope, name_of};

impl ControlApi {
    pub fn inbox(&self, principal: &Principal, follow: bool) -> Result<EventStream<InboxMessage>, ControlError> {
        principal.require_scope(Scope::MessagesRead)?;
        let messages = Arc::clone(&self.0.messages);
        let user = name_of(principal.uid)?;
        self.stream(principal, async move |client| messages.send_messages(&client, &user, follow).await)
    }

    pub async fn acknowledge(&self, principal: &Principal, ids: &[String]) -> Result<(), ControlError> {
        principal.require_scope(Scope::MessagesRead)?;
        self.0.messages.acknowledge(principal, ids).await
    }

    pub async fn send_to_run(&self, principal: &Principal, request: SendRequest) -> Result<Receipt, ControlError> {
        principal.require_scope(Scope::MessagesWrite)?;
        self.0.messages.send_to_run(principal, request).await
    }

    pub fn senders(&self, principal: &Principal) -> Result<Senders, ControlError> {
        principal.require_scope(Scope::MessagesRead)?;
        Ok(Senders { users: self.0.messages.store.senders(&name_of(principal.uid)?)? })
    }

    pub async fn change_senders(
        &self,
        principal: &Principal,
        change: ChangeSendersRequest,
    ) -> Result<Senders, ControlError> {
        principal.require_scope(Scope::MessagesWrite)?;
        self.0.messages.change_senders(principal, change).await
    }
}
