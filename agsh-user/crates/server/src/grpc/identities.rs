//! `agsh.v1.Identities`

use agsh_api::proto::identities_server::Identities;
use agsh_api::proto::{
    AddIdentityRequest, GenesisRequest, Identity, IssueTokenRequest, IssueTokenResponse, ListIdentitiesRequest,
    ListIdentitiesResponse, ListTokensRequest, ListTokensResponse, RemoveIdentityRequest, RevokeTokenRequest, Token,
};
use tonic::{Request, Response};

use crate::grpc::service::{Answer, Service, person};

#[tonic::async_trait]
impl Identities for Service {
    async fn genesis(&self, request: Request<GenesisRequest>) -> Answer<ListIdentitiesResponse> {
        let identities = self.control.genesis(&person(&request)?, &request.get_ref().user).await?;
        Ok(Response::new(ListIdentitiesResponse { identities }))
    }

    async fn add(&self, request: Request<AddIdentityRequest>) -> Answer<Identity> {
        Ok(Response::new(self.control.add_identity(&person(&request)?, request.into_inner()).await?))
    }

    async fn list(&self, request: Request<ListIdentitiesRequest>) -> Answer<ListIdentitiesResponse> {
        let identities = self.control.identities(&person(&request)?, &request.get_ref().user)?;
        Ok(Response::new(ListIdentitiesResponse { identities }))
    }

    async fn remove(&self, request: Request<RemoveIdentityRequest>) -> Answer<Identity> {
        let RemoveIdentityRequest { name, user } = request.get_ref();
        Ok(Response::new(self.control.remove_identity(&person(&request)?, user, name).await?))
    }

    async fn issue_token(&self, request: Request<IssueTokenRequest>) -> Answer<IssueTokenResponse> {
        Ok(Response::new(self.control.issue_token(&person(&request)?, request.into_inner()).await?))
    }

    async fn list_tokens(&self, request: Request<ListTokensRequest>) -> Answer<ListTokensResponse> {
        Ok(Response::new(ListTokensResponse {
            tokens: self.control.tokens(&person(&request)?, &request.get_ref().user)?,
        }))
    }

    async fn revoke_token(&self, request: Request<RevokeTokenRequest>) -> Answer<Token> {
        Ok(Response::new(self.control.revoke_token(&person(&request)?, &request.get_ref().id).await?))
    }
}
