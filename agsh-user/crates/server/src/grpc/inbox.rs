//! `agsh.v1.Inbox`

use agsh_api::proto::inbox_server::Inbox;
use agsh_api::proto::{
    AcknowledgeRequest, AcknowledgeResponse, ChangeSendersRequest, InboxMessage, ListSendersRequest, ReadInboxRequest,
    Receipt, SendRequest, Senders,
};
use tonic::{Request, Response};

use crate::grpc::service::{Answer, Items, Service, person, streamed};

#[tonic::async_trait]
impl Inbox for Service {
    type ReadStream = Items<InboxMessage>;

    async fn read(&self, request: Request<ReadInboxRequest>) -> Answer<Self::ReadStream> {
        Ok(streamed(self.control.inbox(&person(&request)?, request.get_ref().follow)?))
    }

    async fn acknowledge(&self, request: Request<AcknowledgeRequest>) -> Answer<AcknowledgeResponse> {
        self.control.acknowledge(&person(&request)?, &request.get_ref().ids).await?;
        Ok(Response::new(AcknowledgeResponse {}))
    }

    async fn send(&self, request: Request<SendRequest>) -> Answer<Receipt> {
        Ok(Response::new(self.control.send_to_run(&person(&request)?, request.into_inner()).await?))
    }

    async fn list_senders(&self, request: Request<ListSendersRequest>) -> Answer<Senders> {
        Ok(Response::new(self.control.senders(&person(&request)?)?))
    }

    async fn change_senders(&self, request: Request<ChangeSendersRequest>) -> Answer<Senders> {
        Ok(Response::new(self.control.change_senders(&person(&request)?, request.into_inner()).await?))
    }
}
