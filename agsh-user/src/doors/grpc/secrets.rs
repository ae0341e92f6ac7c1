//! `agsh.v1.Secrets`

use tonic::{Request, Response};

use super::{Answer, person};
use crate::broker::control::Control;
use crate::proto::secrets_server::Secrets;
use crate::proto::{
    ListSecretsRequest, ListSecretsResponse, RemoveSecretRequest, RemoveSecretResponse, Secret, SetSecretRequest,
};

#[tonic::async_trait]
impl Secrets for Control {
    async fn set(&self, request: Request<SetSecretRequest>) -> Answer<Secret> {
        Ok(Response::new(self.set_secret(&person(&request)?, request.into_inner()).await?))
    }

    async fn list(&self, request: Request<ListSecretsRequest>) -> Answer<ListSecretsResponse> {
        Ok(Response::new(ListSecretsResponse { secrets: self.secrets(&person(&request)?, &request.get_ref().user)? }))
    }

    async fn remove(&self, request: Request<RemoveSecretRequest>) -> Answer<RemoveSecretResponse> {
        self.remove_secret(&person(&request)?, request.into_inner()).await?;
        Ok(Response::new(RemoveSecretResponse {}))
    }
}
