//! `agsh.v1.Secrets`

use agsh_api::proto::secrets_server::Secrets;
use agsh_api::proto::{
    ListSecretsRequest, ListSecretsResponse, RemoveSecretRequest, RemoveSecretResponse, Secret, SetSecretRequest,
};
use tonic::{Request, Response};

use crate::grpc::service::{Answer, Service, person};

#[tonic::async_trait]
impl Secrets for Service {
    async fn set(&self, request: Request<SetSecretRequest>) -> Answer<Secret> {
        Ok(Response::new(self.control.set_secret(&person(&request)?, request.into_inner()).await?))
    }

    async fn list(&self, request: Request<ListSecretsRequest>) -> Answer<ListSecretsResponse> {
        Ok(Response::new(ListSecretsResponse {
            secrets: self.control.secrets(&person(&request)?, &request.get_ref().user)?,
        }))
    }

    async fn remove(&self, request: Request<RemoveSecretRequest>) -> Answer<RemoveSecretResponse> {
        self.control.remove_secret(&person(&request)?, request.into_inner()).await?;
        Ok(Response::new(RemoveSecretResponse {}))
    }
}
