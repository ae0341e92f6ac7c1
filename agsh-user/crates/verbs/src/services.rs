//! What the broker provides to verbs. The broker implements the traits in this file.

use std::sync::Arc;
use std::time::Duration;

use agsh_api::proto::{CapabilityRequest, Denial, InboxMessage, Receipt};
use agsh_api::verb_spec::Object;
use agsh_audit::Log;
use agsh_egress::RunEgress;
use agsh_ipc::run::{ParentRun, RunId, RunRecord};
use agsh_tools::Servers;
use tokio::sync::watch;

use crate::child_table::Children;
use crate::failure::Failure;
use crate::worker_link::WorkerLink;

/// Flushes a run's pending kernel events.
#[tonic::async_trait]
pub trait EventSync: Send + Sync {
    /// Waits until all events so far have been passed to [`crate::Context::observe`]. Returns false on timeout.
    async fn flush_events_of(&self, run: RunId) -> bool;
}

/// The broker's services that one run's verbs use.
pub struct Services {
    pub event_sync: Arc<dyn EventSync>,
    pub log: Log,
    pub worker: Arc<WorkerLink>,
    /// The worker of the run's topmost ancestor, or its own if it has no parent.
    pub top_worker: Arc<WorkerLink>,
    pub run_egress: Arc<RunEgress>,
    pub authority: Arc<dyn Authority>,
    pub children: Children,
    pub mailbox: Arc<dyn Mailbox>,
    pub servers: Arc<Servers>,
}

/// The broker's operations on capability requests and child runs.
#[tonic::async_trait]
pub trait Authority: Send + Sync {
    /// Files a request for the rights in `manifest`, for the whole run if `command` is empty.
    async fn ask(
        &self,
        run: RunId,
        manifest: Object,
        command: Vec<String>,
        reason: String,
    ) -> Result<CapabilityRequest, Failure>;
    /// Returns whether the run's tier and agent identity permit granting `manifest`, given that the rules do.
    fn could_grant(&self, run: &RunRecord, manifest: &serde_json::Value) -> bool;
    /// Subscribes to a run's requests. Returns `None` if the run is not live.
    fn requests(&self, run: RunId) -> Option<watch::Receiver<Vec<CapabilityRequest>>>;
    /// Grants a child's request for `seconds`, or refuses it if `seconds` is `None`.
    async fn answer(
        &self,
        parent: RunId,
        id: String,
        seconds: Option<u64>,
        note: String,
    ) -> Result<CapabilityRequest, Failure>;
    /// Waits until the start of the child that the given call spawns is in the log, and returns its id. Returns `None`
    /// if the parent has ended.
    async fn wait_for_child(&self, lineage: ParentRun) -> Option<RunId>;
    async fn denials(&self, run: RunId) -> Vec<Denial>;
}

/// The broker's operations on messages.
#[tonic::async_trait]
pub trait Mailbox: Send + Sync {
    /// Sends `text` to the run `run_id`, or to the inbox of `user` if `run_id` is empty. The inner error means that the
    /// receiver has not consented to messages from this sender.
    async fn send(&self, from: RunId, user: &str, run_id: &str, text: &str)
    -> Result<Result<Receipt, String>, Failure>;

    /// Takes the run's oldest unread messages, waiting up to `timeout` for one, and also returns how many remain. With
    /// `again`, returns the previously taken messages instead.
    async fn take(&self, run: RunId, again: bool, timeout: Duration) -> Result<(Vec<InboxMessage>, usize), Failure>;
}
