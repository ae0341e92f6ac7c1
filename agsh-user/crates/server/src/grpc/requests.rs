//! `agsh.v1.Requests`

use agsh_api::proto::requests_server::Requests;
use agsh_api::proto::{
    ApproveRequest, CapabilityRequest, ListRequestsRequest, ListRequestsResponse, RefuseRequest, RevokeRequest,
};
use tonic::{Request, Response};

use crate::grpc::service::{Answer, Service, person};

#[tonic::async_trait]
impl Requests for Service {
    async fn list(&self, request: Request<ListRequestsRequest>) -> Answer<ListRequestsResponse> {
        Ok(Response::new(ListRequestsResponse {
            requests: self.control.requests(&person(&request)?, request.into_inner()).await?,
        }))
    }

    async fn approve(&self, request: Request<ApproveRequest>) -> Answer<CapabilityRequest> {
        Ok(Response::new(self.control.approve(&person(&request)?, request.into_inner()).await?))
    }

    async fn refuse(&self, request: Request<RefuseRequest>) -> Answer<CapabilityRequest> {
        Ok(Response::new(self.control.refuse(&person(&request)?, request.into_inner()).await?))
    }

    async fn revoke(&self, request: Request<RevokeRequest>) -> Answer<CapabilityRequest> {
        Ok(Response::new(self.control.revoke(&person(&request)?, request.into_inner()).await?))
    }
}
