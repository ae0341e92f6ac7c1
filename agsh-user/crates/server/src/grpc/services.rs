//! `agsh.v1.Audit` and `agsh.v1.Runs`

use agsh_api::proto::audit_server::Audit;
use agsh_api::proto::runs_server::Runs;
use agsh_api::proto::{
    Event, KillRequest, KillResponse, ListRunsRequest, ListRunsResponse, OcsfEvent, PauseRequest, ResumeRequest, Run,
    StatusRequest, StatusResponse, TailRequest, VerifyRequest, VerifyResponse,
};
use tonic::{Request, Response};

use crate::grpc::service::{Answer, Items, Service, person, streamed};

#[tonic::async_trait]
impl Audit for Service {
    type TailStream = Items<Event>;
    type TailOcsfStream = Items<OcsfEvent>;

    async fn tail(&self, request: Request<TailRequest>) -> Answer<Self::TailStream> {
        Ok(streamed(self.control.tail(&person(&request)?, request.into_inner()).await?))
    }

    async fn tail_ocsf(&self, request: Request<TailRequest>) -> Answer<Self::TailOcsfStream> {
        Ok(streamed(self.control.tail_ocsf(&person(&request)?, request.into_inner()).await?))
    }

    async fn verify(&self, request: Request<VerifyRequest>) -> Answer<VerifyResponse> {
        Ok(Response::new(self.control.verify(&person(&request)?, request.into_inner()).await?))
    }

    async fn status(&self, request: Request<StatusRequest>) -> Answer<StatusResponse> {
        Ok(Response::new(self.control.status(&person(&request)?).await?))
    }
}

#[tonic::async_trait]
impl Runs for Service {
    async fn list(&self, request: Request<ListRunsRequest>) -> Answer<ListRunsResponse> {
        Ok(Response::new(ListRunsResponse {
            runs: self.control.runs(&person(&request)?, request.get_ref().all).await?,
        }))
    }

    async fn kill(&self, request: Request<KillRequest>) -> Answer<KillResponse> {
        self.control.kill(&person(&request)?, &request.get_ref().run_id).await?;
        Ok(Response::new(KillResponse {}))
    }

    async fn pause(&self, request: Request<PauseRequest>) -> Answer<Run> {
        Ok(Response::new(self.control.set_paused(&person(&request)?, &request.get_ref().run_id, true).await?))
    }

    async fn resume(&self, request: Request<ResumeRequest>) -> Answer<Run> {
        Ok(Response::new(self.control.set_paused(&person(&request)?, &request.get_ref().run_id, false).await?))
    }
}
