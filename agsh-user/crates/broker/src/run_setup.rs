//! Builds a live run's state from the enforcer's record, and connects it to the broker's services.

use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use agsh_api::agent_socket::MAX_CALLS_AT_ONCE;
use agsh_base::error::{Context as _, Result};
use agsh_egress::Budget;
use agsh_ipc::run::RunRecord;
use agsh_policy::Mounts;
use agsh_sys::wire::MAX_MESSAGE_BYTES;
use agsh_verbs::{Children, Context, Services, WorkerLink};
use tokio::sync::{Semaphore, watch};

use crate::broker::Broker;
use crate::manifest_info::ManifestInfo;
use crate::requests::authority::RunAuthority;
use crate::requests::run_state::RunRequests;
use crate::run::Run;
use crate::switch_state::RunSwitches;
use crate::usage_source::UsageSource;
use crate::{run_egress, servers};

/// The limit on one run's connections to the agent door. Each client keeps two open besides those of its calls.
const MAX_CONNECTIONS: usize = 256;

pub(crate) fn new_run(record: RunRecord, manifest: &ManifestInfo, broker: &Broker) -> Result<Arc<Run>> {
    let mounts = Mounts::parse(&record.mountinfo).context("cannot read the run's mounts")?;
    let redaction = broker.redactor.register_run(&record)?;
    let evaluator = Arc::clone(&manifest.evaluator);
    let manifest_sha256 = manifest.sha256.clone();
    let worker = Arc::new(WorkerLink::new(record.id.worker_socket(&broker.home)));
    let limits = &record.sealed.limits;
    let parent = broker.runs.parent_of(&record);
    let calls = Budget::new(limits.calls, parent.as_ref().map(|parent| Arc::clone(&parent.context.calls)));
    let terminal = parent.as_ref().map(|parent| Arc::clone(&parent.requests.terminal)).unwrap_or_default();
    let top_worker = Arc::clone(parent.as_ref().map_or(&worker, |parent| &parent.context.services.top_worker));
    let switches = RunSwitches::new(&record, parent.as_ref().map(|parent| &parent.switches));
    let tokens = Budget::new(limits.tokens, parent.map(|parent| Arc::clone(&parent.tokens)));
    let services = |record: &RunRecord, run: &Weak<Run>| Services {
        event_sync: Arc::clone(&broker.enforcer) as _,
        log: broker.log.clone(),
        worker,
        top_worker,
        run_egress: run_egress::open(broker, record, run.clone()),
        authority: Arc::new(RunAuthority(Arc::clone(&broker.requests))),
        children: Children::default(),
        mailbox: Arc::clone(&broker.messages) as _,
        servers: servers::of(broker, record),
    };
    Ok(Arc::new_cyclic(|run| Run {
        usage: UsageSource::of(&record),
        base_evaluator: Arc::clone(&evaluator),
        requests: RunRequests { terminal, ..RunRequests::default() },
        switches,
        started_children: watch::Sender::default(),
        tokens,
        spent_by_ended_children: Default::default(),
        context: {
            let services = services(&record, run);
            Arc::new(Context::new(agsh_verbs::registry::all(), record, evaluator, calls, services))
        },
        mounts,
        manifest_sha256,
        exact_sha256: manifest.exact_sha256.clone(),
        redaction,
        ended: watch::Sender::new(false),
        paused: watch::Sender::new(false),
        last_call_id: AtomicU64::new(0),
        events_since_checkpoint: AtomicU64::new(0),
        is_end_logged: AtomicBool::new(false),
        logged_ahead: AtomicU64::new(0),
        damage: OnceLock::new(),
        connections: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
        call_slots: Semaphore::new(MAX_CALLS_AT_ONCE),
        request_bytes: Semaphore::new(MAX_MESSAGE_BYTES),
        execs: Mutex::default(),
    }))
}
