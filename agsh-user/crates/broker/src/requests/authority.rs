//! Serves the verbs that request rights, answer a child's request or start a child.

use std::sync::Arc;

use agsh_api::proto::{CapabilityRequest, Denial};
use agsh_api::verb_spec::Object;
use agsh_ipc::run::{ParentRun, RunId, RunRecord};
use agsh_verbs::{Authority, Failure, Refusal};

use crate::control::run_to_completion;
use crate::error::ControlError;
use crate::requests::denials::recent_denials;
use crate::requests::service::Requests;

fn failure(error: ControlError) -> Failure {
    match error {
        ControlError::Denied(why) => Refusal::exceeds_parent("grant", "the request", &why).into(),
        other => Failure::Quoting { message: "the request was not taken".into(), detail: other.to_string() },
    }
}

/// Wraps the `Arc` that [`Requests`] needs to spawn tasks, since [`Authority`]'s methods take only `&self`.
pub(crate) struct RunAuthority(pub Arc<Requests>);

#[tonic::async_trait]
impl Authority for RunAuthority {
    async fn ask(
        &self,
        run: RunId,
        manifest: Object,
        command: Vec<String>,
        reason: String,
    ) -> Result<CapabilityRequest, Failure> {
        let run = self.0.runs.require_live(run)?;
        run_to_completion(Arc::clone(&self.0).ask(run, manifest, command, reason, false)).await.map_err(failure)
    }

    fn could_grant(&self, run: &RunRecord, manifest: &serde_json::Value) -> bool {
        self.0.could_grant(run, manifest)
    }

    fn requests(&self, run: RunId) -> Option<tokio::sync::watch::Receiver<Vec<CapabilityRequest>>> {
        Some(self.0.runs.get(run)?.requests.all.subscribe())
    }

    async fn answer(
        &self,
        parent: RunId,
        id: String,
        seconds: Option<u64>,
        note: String,
    ) -> Result<CapabilityRequest, Failure> {
        let parent = self.0.runs.require_live(parent)?;
        run_to_completion(Arc::clone(&self.0).answer_child(parent, id, seconds, note)).await.map_err(failure)
    }

    async fn wait_for_child(&self, ParentRun { run, call_id, .. }: ParentRun) -> Option<RunId> {
        let parent = self.0.runs.get(run)?;
        let mut started_children = parent.started_children.subscribe();
        let started_children = started_children
            .wait_for(|started_children| started_children.iter().any(|(call, _)| *call == call_id))
            .await
            .ok()?;
        started_children.iter().find(|(call, _)| *call == call_id).map(|(_, child)| *child)
    }

    async fn denials(&self, run: RunId) -> Vec<Denial> {
        self.0.enforcer.flush(Some(run)).await;
        let log = self.0.log.clone();
        match tokio::task::spawn_blocking(move || recent_denials(&log, run.to_string(), |_| true)).await {
            Ok(Ok(denials)) => denials,
            _ => Vec::new(),
        }
    }
}
