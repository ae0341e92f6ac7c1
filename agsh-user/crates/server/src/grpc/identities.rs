//! The `agsh.v1.Identities` service.

use agsh_api::proto::identities_server::Identities;
use agsh_api::proto::{
    AddIdentityRequest, GenesisRequest, Identity, IssueTokenRequest, IssueTokenResponse, ListIdentitiesRequest,
    ListIdentitiesResponse, ListTokensRequest, ListTokensResponse, RemoveIdentityRequest, RevokeTokenRequest, Token,
};
use tonic::{Request, Response};

use crate::grpc::service::{RpcResult, Service, principal};

#[tonic::async_trait]
impl Identities for Service {
    async fn genesis(&self, request: Request<GenesisRequest>) -> RpcResult<ListIdentitiesResponse> {
        let identities = self.control.genesis(&principal(&request)?, &request.get_ref().user).await?;
        Ok(Response::new(ListIdentitiesResponse { identities }))
    }

    async fn add(&self, request: Request<AddIdentityRequest>) -> RpcResult<Identity> {
        Ok(Response::new(self.control.add_identity(&principal(&request)?, request.into_inner()).await?))
    }

    async fn list(&self, request: Request<ListIdentitiesRequest>) -> RpcResult<ListIdentitiesResponse> {
        let identities = self.control.identities(&principal(&request)?, &request.get_ref().user)?;
        Ok(Response::new(ListIdentitiesResponse { identities }))
    }

    async fn remove(&self, request: Request<RemoveIdentityRequest>) -> RpcResult<Identity> {
        let RemoveIdentityRequest { name, user } = request.get_ref();
        Ok(Response::new(self.control.remove_identity(&principal(&request)?, user, name).await?))
    }

    async fn issue_token(&self, request: Request<IssueTokenRequest>) -> RpcResult<IssueTokenResponse> {
        Ok(Response::new(self.control.issue_token(&principal(&request)?, request.into_inner()).await?))
    }

    async fn list_tokens(&self, request: Request<ListTokensRequest>) -> RpcResult<ListTokensResponse> {
        Ok(Response::new(ListTokensResponse {
            tokens: self.control.tokens(&principal(&request)?, &request.get_ref().user)?,
        }))
    }

    async fn revoke_token(&self, request: Request<RevokeTokenRequest>) -> RpcResult<Token> {
        Ok(Response::new(self.control.revoke_token(&principal(&request)?, &request.get_ref().id).await?))
    }
}
