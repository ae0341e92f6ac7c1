//! Runs and their children, and what the verbs of authority ask of the broker.

use std::sync::Arc;

use agsh_api::proto::{CapabilityRequest, Denial};
use agsh_api::verb_spec::Object;
use agsh_base::sync::lock;
use agsh_ipc::run::{ParentRun, RunId, RunRecord};
use agsh_verbs::{Authority, Failure, Refusal};

use crate::broker::Broker;
use crate::control::{ControlError, to_the_end};
use crate::requests::ask::recent_denials;
use crate::run::Run;

impl Broker {
    fn run(&self, id: RunId) -> Option<Arc<Run>> {
        lock(&self.runs).get(&id).cloned()
    }

    pub(super) fn live(&self) -> Vec<Arc<Run>> {
        lock(&self.runs).values().cloned().collect()
    }

    pub(super) fn parent_of(&self, child: &RunRecord) -> Option<Arc<Run>> {
        self.run(child.parent_id()?)
    }

    /// The hashes of its manifest and its ancestors'. A parent chooses both a child's manifest and its
    /// command, so the child's hash alone does not say whom a person has trusted.
    pub(super) fn pedigree(&self, run: &Arc<Run>) -> String {
        let line = std::iter::successors(Some(Arc::clone(run)), |run| self.parent_of(run.record()));
        let mut hashes: Vec<_> = line.map(|run| (run.exact_sha256.clone(), run.record().parent.is_some())).collect();
        // An ancestor that has just ended must not make it pass for a run that a person started.
        hashes.extend(hashes.last().filter(|(_, is_child)| *is_child).map(|_| ("unknown".into(), false)));
        hashes.into_iter().map(|(hash, _)| hash).collect::<Vec<_>>().join(" ")
    }

    /// `run` and its descendants, each after its parent.
    pub(super) fn family(&self, run: &Arc<Run>) -> Vec<Arc<Run>> {
        let (runs, mut family, mut done) = (lock(&self.runs), vec![Arc::clone(run)], 0);
        while let Some(parent) = family.get(done).map(|run| run.record().id) {
            family.extend(runs.values().filter(|run| run.record().parent_id() == Some(parent)).cloned());
            done += 1;
        }
        family
    }

    /// Tells the call that is starting `child`, if one is.
    pub(super) fn announce_birth(&self, child: &RunRecord) {
        /// As many as a run can have calls under way.
        const MAX_BIRTHS: usize = 256;
        if let Some((parent, ParentRun { call_id, .. })) = self.parent_of(child).zip(child.parent) {
            parent.births.send_modify(|births| {
                births.push_front((call_id, child.id));
                births.truncate(MAX_BIRTHS);
            });
        }
    }

    pub(super) fn still_live(&self, id: RunId) -> Result<Arc<Run>, Failure> {
        self.run(id).ok_or_else(|| Failure::Error("the run has ended".into()))
    }
}

fn failure(error: ControlError) -> Failure {
    match error {
        ControlError::Denied(why) => Refusal::above_parent("grant", "the request", &why).into(),
        other => Failure::Quoting { message: "the request was not taken".into(), detail: other.to_string() },
    }
}

/// A trait's methods cannot take the broker by `Arc`, which these need.
pub(super) struct Link(pub Arc<Broker>);

#[tonic::async_trait]
impl Authority for Link {
    async fn ask(&self, run: RunId, manifest: Object, reason: String) -> Result<CapabilityRequest, Failure> {
        to_the_end(Arc::clone(&self.0).ask(self.0.still_live(run)?, manifest, reason)).await.map_err(failure)
    }

    fn could_grant(&self, run: &RunRecord, manifest: &serde_json::Value) -> bool {
        self.0.could_grant(run, manifest)
    }

    fn requests(&self, run: RunId) -> Option<tokio::sync::watch::Receiver<Vec<CapabilityRequest>>> {
        Some(self.0.run(run)?.requests.all.subscribe())
    }

    async fn answer(
        &self,
        parent: RunId,
        id: String,
        seconds: Option<u64>,
        note: String,
    ) -> Result<CapabilityRequest, Failure> {
        to_the_end(Arc::clone(&self.0).answer_child(self.0.still_live(parent)?, id, seconds, note))
            .await
            .map_err(failure)
    }

    async fn born(&self, ParentRun { run, call_id, .. }: ParentRun) -> Option<RunId> {
        let parent = self.0.run(run)?;
        let mut births = parent.births.subscribe();
        let births = births.wait_for(|births| births.iter().any(|(call, _)| *call == call_id)).await.ok()?;
        births.iter().find(|(call, _)| *call == call_id).map(|(_, child)| *child)
    }

    async fn denials(&self, run: RunId) -> Vec<Denial> {
        self.0.line.flush(Some(run)).await;
        let log = self.0.log.clone();
        tokio::task::spawn_blocking(move || recent_denials(&log, run.to_string(), |_| true))
            .await
            .ok()
            .and_then(Result::ok)
            .unwrap_or_default()
    }
}
