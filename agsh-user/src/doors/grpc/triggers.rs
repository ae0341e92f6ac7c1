//! `agsh.v1.Triggers` and `agsh.v1.Chat`, which both rest on warrants.

use tonic::{Request, Response};

use super::{Answer, person};
use crate::broker::control::Control;
use crate::proto::chat_server::Chat;
use crate::proto::triggers_server::Triggers;
use crate::proto::{
    AddTriggerRequest, AddTriggerResponse, FireTriggerRequest, GetChatRequest, ListTriggersRequest,
    ListTriggersResponse, RemoveChatRequest, RemoveTriggerRequest, SetChatRequest, Terms, Trigger,
};

#[tonic::async_trait]
impl Triggers for Control {
    async fn add(&self, request: Request<AddTriggerRequest>) -> Answer<AddTriggerResponse> {
        Ok(Response::new(self.add_trigger(&person(&request)?, request.into_inner()).await?))
    }

    async fn list(&self, request: Request<ListTriggersRequest>) -> Answer<ListTriggersResponse> {
        Ok(Response::new(ListTriggersResponse {
            triggers: self.triggers(&person(&request)?, &request.get_ref().user)?,
        }))
    }

    async fn remove(&self, request: Request<RemoveTriggerRequest>) -> Answer<Trigger> {
        let RemoveTriggerRequest { name, user } = request.get_ref();
        Ok(Response::new(self.remove_trigger(&person(&request)?, user, name.clone()).await?))
    }

    async fn fire(&self, request: Request<FireTriggerRequest>) -> Answer<Trigger> {
        let FireTriggerRequest { name, user } = request.get_ref();
        Ok(Response::new(self.fire_trigger(&person(&request)?, user, name).await?))
    }
}

#[tonic::async_trait]
impl Chat for Control {
    async fn set(&self, request: Request<SetChatRequest>) -> Answer<Terms> {
        Ok(Response::new(self.set_chat(&person(&request)?, request.into_inner().warrant).await?))
    }

    async fn get(&self, request: Request<GetChatRequest>) -> Answer<Terms> {
        Ok(Response::new(self.chat_terms(&person(&request)?, &request.get_ref().user)?))
    }

    async fn remove(&self, request: Request<RemoveChatRequest>) -> Answer<Terms> {
        Ok(Response::new(self.remove_chat(&person(&request)?, &request.get_ref().user).await?))
    }
}
