//! The `agsh.v1.Audit` and `agsh.v1.Runs` services.

use agsh_api::proto::audit_server::Audit;
use agsh_api::proto::runs_server::Runs;
use agsh_api::proto::{
    AttestRequest, AttestResponse, Event, KillRequest, KillResponse, ListRunsRequest, ListRunsResponse, OcsfEvent,
    PauseRequest, ResumeRequest, Run, StatusRequest, StatusResponse, TailRequest, VerifyRequest, VerifyResponse,
};
use tonic::{Request, Response};

use crate::grpc::service::{ResponseStream, RpcResult, Service, principal, stream_response};

#[tonic::async_trait]
impl Audit for Service {
    type TailStream = ResponseStream<Event>;
    type TailOcsfStream = ResponseStream<OcsfEvent>;

    async fn tail(&self, request: Request<TailRequest>) -> RpcResult<Self::TailStream> {
        Ok(stream_response(self.control.tail(&principal(&request)?, request.into_inner()).await?))
    }

    async fn tail_ocsf(&self, request: Request<TailRequest>) -> RpcResult<Self::TailOcsfStream> {
        Ok(stream_response(self.control.tail_ocsf(&principal(&request)?, request.into_inner()).await?))
    }

    async fn verify(&self, request: Request<VerifyRequest>) -> RpcResult<VerifyResponse> {
        Ok(Response::new(self.control.verify(&principal(&request)?, request.into_inner()).await?))
    }

    async fn attest(&self, request: Request<AttestRequest>) -> RpcResult<AttestResponse> {
        Ok(Response::new(self.control.attest(&principal(&request)?, request.into_inner()).await?))
    }

    async fn status(&self, request: Request<StatusRequest>) -> RpcResult<StatusResponse> {
        Ok(Response::new(self.control.status(&principal(&request)?).await?))
    }
}

#[tonic::async_trait]
impl Runs for Service {
    async fn list(&self, request: Request<ListRunsRequest>) -> RpcResult<ListRunsResponse> {
        Ok(Response::new(ListRunsResponse {
            runs: self.control.runs(&principal(&request)?, request.get_ref().all, "").await?,
        }))
    }

    async fn kill(&self, request: Request<KillRequest>) -> RpcResult<KillResponse> {
        self.control.kill(&principal(&request)?, &request.get_ref().run_id).await?;
        Ok(Response::new(KillResponse {}))
    }

    async fn pause(&self, request: Request<PauseRequest>) -> RpcResult<Run> {
        Ok(Response::new(self.control.set_paused(&principal(&request)?, &request.get_ref().run_id, true).await?))
    }

    async fn resume(&self, request: Request<ResumeRequest>) -> RpcResult<Run> {
        Ok(Response::new(self.control.set_paused(&principal(&request)?, &request.get_ref().run_id, false).await?))
    }
}
