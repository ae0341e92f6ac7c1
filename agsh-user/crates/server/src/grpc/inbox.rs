//! The `agsh.v1.Inbox` service.

use agsh_api::proto::inbox_server::Inbox;
use agsh_api::proto::{
    AcknowledgeRequest, AcknowledgeResponse, ChangeSendersRequest, InboxMessage, ListSendersRequest, ReadInboxRequest,
    Receipt, SendRequest, Senders,
};
use tonic::{Request, Response};

use crate::grpc::service::{ResponseStream, RpcResult, Service, principal, stream_response};

#[tonic::async_trait]
impl Inbox for Service {
    type ReadStream = ResponseStream<InboxMessage>;

    async fn read(&self, request: Request<ReadInboxRequest>) -> RpcResult<Self::ReadStream> {
        Ok(stream_response(self.control.inbox(&principal(&request)?, request.get_ref().follow)?))
    }

    async fn acknowledge(&self, request: Request<AcknowledgeRequest>) -> RpcResult<AcknowledgeResponse> {
        self.control.acknowledge(&principal(&request)?, &request.get_ref().ids).await?;
        Ok(Response::new(AcknowledgeResponse {}))
    }

    async fn send(&self, request: Request<SendRequest>) -> RpcResult<Receipt> {
        Ok(Response::new(self.control.send_to_run(&principal(&request)?, request.into_inner()).await?))
    }

    async fn list_senders(&self, request: Request<ListSendersRequest>) -> RpcResult<Senders> {
        Ok(Response::new(self.control.senders(&principal(&request)?)?))
    }

    async fn change_senders(&self, request: Request<ChangeSendersRequest>) -> RpcResult<Senders> {
        Ok(Response::new(self.control.change_senders(&principal(&request)?, request.into_inner()).await?))
    }
}
