//! The `agsh.v1.Secrets` service.

use agsh_api::proto::secrets_server::Secrets;
use agsh_api::proto::{
    LendRequest, ListSecretsRequest, ListSecretsResponse, RemoveSecretRequest, RemoveSecretResponse, Secret,
    SetSecretRequest, SupplyRequest, SupplyResponse, ValueWanted,
};
use tokio_stream::StreamExt as _;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response};

use crate::grpc::service::{ResponseStream, RpcResult, Service, principal};

#[tonic::async_trait]
impl Secrets for Service {
    type LendStream = ResponseStream<ValueWanted>;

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

    async fn lend(&self, request: Request<LendRequest>) -> RpcResult<Self::LendStream> {
        let wanted = self.control.lend(&principal(&request)?, request.into_inner()).await?;
        Ok(Response::new(Box::pin(ReceiverStream::new(wanted).map(Ok))))
    }

    async fn supply(&self, request: Request<SupplyRequest>) -> RpcResult<SupplyResponse> {
        Ok(Response::new(self.control.supply(&principal(&request)?, request.into_inner()).await?))
    }
}
