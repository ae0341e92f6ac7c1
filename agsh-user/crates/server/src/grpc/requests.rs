//! The `agsh.v1.Requests` service.

use agsh_api::proto::requests_server::Requests;
use agsh_api::proto::{
    AnswerRequest, ApproveRequest, AttendRequest, CapabilityRequest, ListRequestsRequest, ListRequestsResponse,
    RefuseRequest, RevokeRequest,
};
use tokio_stream::StreamExt as _;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response};

use crate::grpc::service::{ResponseStream, RpcResult, Service, principal};

#[tonic::async_trait]
impl Requests for Service {
    type AttendStream = ResponseStream<ListRequestsResponse>;

    async fn attend(&self, request: Request<AttendRequest>) -> RpcResult<Self::AttendStream> {
        let pending = self.control.attend(&principal(&request)?, &request.get_ref().run_id).await?;
        Ok(Response::new(Box::pin(ReceiverStream::new(pending).map(|requests| Ok(ListRequestsResponse { requests })))))
    }

    async fn answer(&self, request: Request<AnswerRequest>) -> RpcResult<CapabilityRequest> {
        Ok(Response::new(self.control.answer(&principal(&request)?, request.into_inner()).await?))
    }

    async fn list(&self, request: Request<ListRequestsRequest>) -> RpcResult<ListRequestsResponse> {
        Ok(Response::new(ListRequestsResponse {
            requests: self.control.requests(&principal(&request)?, request.into_inner()).await?,
        }))
    }

    async fn approve(&self, request: Request<ApproveRequest>) -> RpcResult<CapabilityRequest> {
        Ok(Response::new(self.control.approve(&principal(&request)?, request.into_inner()).await?))
    }

    async fn refuse(&self, request: Request<RefuseRequest>) -> RpcResult<CapabilityRequest> {
        Ok(Response::new(self.control.refuse(&principal(&request)?, request.into_inner()).await?))
    }

    async fn revoke(&self, request: Request<RevokeRequest>) -> RpcResult<CapabilityRequest> {
        Ok(Response::new(self.control.revoke(&principal(&request)?, request.into_inner()).await?))
    }
}
