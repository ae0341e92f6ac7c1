//! The `agsh.v1.Secrets` service.

use agsh_api::proto::secrets_server::Secrets;
use agsh_api::proto::{
    ListSecretsRequest, ListSecretsResponse, RemoveSecretRequest, RemoveSecretResponse, Secret, SetSecretRequest,
};
use tonic::{Request, Response};

use crate::grpc::service::{RpcResult, Service, principal};

#[tonic::async_trait]
impl Secrets for Service {
    async fn set(&self, request: Request<SetSecretRequest>) -> RpcResult<Secret> {
        Ok(Response::new(self.control.set_secret(&principal(&request)?, request.into_inner()).await?))
    }

    async fn list(&self, request: Request<ListSecretsRequest>) -> RpcResult<ListSecretsResponse> {
        Ok(Response::new(ListSecretsResponse {
            secrets: self.control.secrets(&principal(&request)?, &request.get_ref().user)?,
        }))
    }

    async fn remove(&self, request: Request<RemoveSecretRequest>) -> RpcResult<RemoveSecretResponse> {
        self.control.remove_secret(&principal(&request)?, request.into_inner()).await?;
        Ok(Response::new(RemoveSecretResponse {}))
    }
}
