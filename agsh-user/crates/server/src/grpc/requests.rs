//! The `agsh.v1.Requests` service.

use agsh_api::proto::requests_server::Requests;
use agsh_api::proto::{
    ApproveRequest, CapabilityRequest, ListRequestsRequest, ListRequestsResponse, RefuseRequest, RevokeRequest,
};
use tonic::{Request, Response};

use crate::grpc::service::{RpcResult, Service, principal};

#[tonic::async_trait]
impl Requests for Service {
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
