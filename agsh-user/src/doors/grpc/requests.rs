//! `agsh.v1.Requests`

use tonic::{Request, Response};

use super::{Answer, person};
use crate::broker::control::Control;
use crate::proto::requests_server::Requests;
use crate::proto::{
    ApproveRequest, CapabilityRequest, ListRequestsRequest, ListRequestsResponse, RefuseRequest, RevokeRequest,
};

#[tonic::async_trait]
impl Requests for Control {
    async fn list(&self, request: Request<ListRequestsRequest>) -> Answer<ListRequestsResponse> {
        Ok(Response::new(ListRequestsResponse {
            requests: self.requests(&person(&request)?, request.into_inner()).await?,
        }))
    }

    async fn approve(&self, request: Request<ApproveRequest>) -> Answer<CapabilityRequest> {
        Ok(Response::new(self.approve(&person(&request)?, request.into_inner()).await?))
    }

    async fn refuse(&self, request: Request<RefuseRequest>) -> Answer<CapabilityRequest> {
        Ok(Response::new(self.refuse(&person(&request)?, request.into_inner()).await?))
    }

    async fn revoke(&self, request: Request<RevokeRequest>) -> Answer<CapabilityRequest> {
        Ok(Response::new(self.revoke(&person(&request)?, request.into_inner()).await?))
    }
}
