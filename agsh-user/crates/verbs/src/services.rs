//! What the broker provides to verbs. The broker implements the traits in this file.

use std::sync::Arc;
use std::time::Duration;

use agsh_api::proto::{CapabilityRequest, Denial, InboxMessage, Receipt};
use agsh_api::verb_spec::Object;
use agsh_audit::Log;
use agsh_egress::RunEgress;
use agsh_ipc::run::{ParentRun, RunId, RunRecord};
use tokio::sync::watch;

use crate::child_table::Children;
use crate::failure::Failure;

/// Brings the kernel's news of a run up to date.
#[tonic::async_trait]
pub trait EventSync: Send + Sync {
    /// Waits until everything that has happened so far has been passed to [`Context::observe`]. Returns false if that
    /// took too long.
    async fn flush_events_of(&self, run: RunId) -> bool;
}

/// What the broker lends to verbs.
pub struct Services {
    pub witness: Arc<dyn EventSync>,
    pub log: Log,
    pub run_egress: Arc<RunEgress>,
    pub authority: Arc<dyn Authority>,
    pub children: Children,
    pub post: Arc<dyn Mailbox>,
}

/// The broker's part in these verbs, and in those on children.
#[tonic::async_trait]
pub trait Authority: Send + Sync {
    async fn ask(&self, run: RunId, manifest: Object, reason: String) -> Result<CapabilityRequest, Failure>;
    /// Whether the run's tier and its agent leave room for a request that the rules do.
    fn could_grant(&self, run: &RunRecord, manifest: &serde_json::Value) -> bool;
    /// A live run's requests, now and as they change.
    fn requests(&self, run: RunId) -> Option<watch::Receiver<Vec<CapabilityRequest>>>;
    /// Grants a child's request for `seconds`, or with `None` refuses it.
    async fn answer(
        &self,
        parent: RunId,
        id: String,
        seconds: Option<u64>,
        note: String,
    ) -> Result<CapabilityRequest, Failure>;
    /// Waits until the child that this call starts is in the log.
    async fn born(&self, lineage: ParentRun) -> Option<RunId>;
    async fn denials(&self, run: RunId) -> Vec<Denial>;
}

/// The broker's side.
#[tonic::async_trait]
pub trait Mailbox: Send + Sync {
    /// To a user's inbox if `run_id` is empty. The inner error says that the receiver has not consented.
    async fn send(&self, from: RunId, user: &str, run_id: &str, text: &str)
    -> Result<Result<Receipt, String>, Failure>;

    /// Takes the run's oldest messages, after waiting up to `timeout` for one, and says how many are left.
    /// With `again`, gives the last ones that were taken.
    async fn take(&self, run: RunId, again: bool, timeout: Duration) -> Result<(Vec<InboxMessage>, usize), Failure>;
}
