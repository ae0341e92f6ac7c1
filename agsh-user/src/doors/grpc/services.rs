//! `agsh.v1.Audit` and `agsh.v1.Runs`

use tonic::{Request, Response};

use super::{Answer, Items, person, streamed};
use crate::broker::control::Control;
use crate::proto::{
    Event, KillRequest, KillResponse, ListRunsRequest, ListRunsResponse, OcsfEvent, PauseRequest, ResumeRequest, Run,
    StatusRequest, StatusResponse, TailRequest, VerifyRequest, VerifyResponse, audit_server::Audit, runs_server::Runs,
};

#[tonic::async_trait]
impl Audit for Control {
    type TailStream = Items<Event>;
    type TailOcsfStream = Items<OcsfEvent>;

    async fn tail(&self, request: Request<TailRequest>) -> Answer<Self::TailStream> {
        Ok(streamed(self.tail(&person(&request)?, request.into_inner()).await?))
    }

    async fn tail_ocsf(&self, request: Request<TailRequest>) -> Answer<Self::TailOcsfStream> {
        Ok(streamed(self.tail_ocsf(&person(&request)?, request.into_inner()).await?))
    }

    async fn verify(&self, request: Request<VerifyRequest>) -> Answer<VerifyResponse> {
        Ok(Response::new(self.verify(&person(&request)?, request.into_inner()).await?))
    }

    async fn status(&self, request: Request<StatusRequest>) -> Answer<StatusResponse> {
        Ok(Response::new(self.status(&person(&request)?).await?))
    }
}

#[tonic::async_trait]
impl Runs for Control {
    async fn list(&self, request: Request<ListRunsRequest>) -> Answer<ListRunsResponse> {
        Ok(Response::new(ListRunsResponse { runs: self.runs(&person(&request)?, request.get_ref().all).await? }))
    }

    async fn kill(&self, request: Request<KillRequest>) -> Answer<KillResponse> {
        self.kill(&person(&request)?, &request.get_ref().run_id).await?;
        Ok(Response::new(KillResponse {}))
    }

    async fn pause(&self, request: Request<PauseRequest>) -> Answer<Run> {
        Ok(Response::new(self.set_paused(&person(&request)?, &request.get_ref().run_id, true).await?))
    }

    async fn resume(&self, request: Request<ResumeRequest>) -> Answer<Run> {
        Ok(Response::new(self.set_paused(&person(&request)?, &request.get_ref().run_id, false).await?))
    }
}
