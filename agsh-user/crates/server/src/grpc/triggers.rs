//! The `agsh.v1.Triggers` and `agsh.v1.Chat` services, which both manage stored launches.

use agsh_api::proto::chat_server::Chat;
use agsh_api::proto::triggers_server::Triggers;
use agsh_api::proto::{
    AddTriggerRequest, AddTriggerResponse, FireTriggerRequest, GetChatRequest, ListTriggersRequest,
    ListTriggersResponse, RemoveChatRequest, RemoveTriggerRequest, SetChatRequest, Terms, Trigger,
};
use tonic::{Request, Response};

use crate::grpc::service::{RpcResult, Service, principal};

#[tonic::async_trait]
impl Triggers for Service {
    async fn add(&self, request: Request<AddTriggerRequest>) -> RpcResult<AddTriggerResponse> {
        Ok(Response::new(self.control.add_trigger(&principal(&request)?, request.into_inner()).await?))
    }

    async fn list(&self, request: Request<ListTriggersRequest>) -> RpcResult<ListTriggersResponse> {
        Ok(Response::new(ListTriggersResponse {
            triggers: self.control.triggers(&principal(&request)?, &request.get_ref().user)?,
        }))
    }

    async fn remove(&self, request: Request<RemoveTriggerRequest>) -> RpcResult<Trigger> {
        let RemoveTriggerRequest { name, user } = request.get_ref();
        Ok(Response::new(self.control.remove_trigger(&principal(&request)?, user, name.clone()).await?))
    }

    async fn fire(&self, request: Request<FireTriggerRequest>) -> RpcResult<Trigger> {
        let FireTriggerRequest { name, user } = request.get_ref();
        Ok(Response::new(self.control.fire_trigger(&principal(&request)?, user, name).await?))
    }
}

#[tonic::async_trait]
impl Chat for Service {
    async fn set(&self, request: Request<SetChatRequest>) -> RpcResult<Terms> {
        Ok(Response::new(self.control.set_chat(&principal(&request)?, request.into_inner().warrant).await?))
    }

    async fn get(&self, request: Request<GetChatRequest>) -> RpcResult<Terms> {
        Ok(Response::new(self.control.chat_terms(&principal(&request)?, &request.get_ref().user)?))
    }

    async fn remove(&self, request: Request<RemoveChatRequest>) -> RpcResult<Terms> {
        Ok(Response::new(self.control.remove_chat(&principal(&request)?, &request.get_ref().user).await?))
    }
}
