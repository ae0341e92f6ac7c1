//! A live run, as the broker knows it. All of this can be rebuilt from the enforcer's record and the log.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use agsh_api::agent_socket::{BUSY, MAX_CALLS_AT_ONCE};
use agsh_api::proto::event::Kind;
use agsh_api::proto::{self, Event};
use agsh_base::error::{Context as _, Result};
use agsh_base::text;
use agsh_compare::history::portable;
use agsh_egress::Budget;
use agsh_ipc::run::{RunId, RunRecord};
use agsh_manifest::redacted;
use agsh_policy::{Evaluator, Mounts, Recording};
use agsh_sys::wire::MAX_MESSAGE_BYTES;
use agsh_verbs::{Children, Context, Services};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit, watch};

use crate::broker::Broker;
use crate::manifest_info::ManifestInfo;
use crate::quota::UsageSource;
use crate::redact::RunRedaction;
use crate::requests::Requests;
use crate::{family, run_egress};

/// Connections of one run to the agent door. Each client keeps two besides those of its calls.
const MAX_CONNECTIONS: usize = 256;

pub struct Run {
    pub context: Arc<Context>,
    pub gauge: UsageSource,
    pub mounts: Mounts,
    pub manifest_sha256: String,
    /// As in [`ManifestInfo`]. Standing approvals are kept under it.
    pub exact_sha256: String,
    pub redaction: RunRedaction,
    /// Becomes true once the run's end is in the log.
    pub ended: watch::Sender<bool>,
    pub paused: watch::Sender<bool>,
    pub requests: Requests,
    /// The rules of its manifest, with no grant.
    pub first_judge: Arc<Evaluator>,
    /// Its latest children, each with the call that started it.
    pub births: watch::Sender<VecDeque<(u64, RunId)>>,
    pub tokens: Arc<Budget>,
    /// What descendants who have ended spent of each of [`Self::budgets`].
    pub bygone: [AtomicU64; 2],
    pub last_call_id: AtomicU64,
    pub events_since_checkpoint: AtomicU64,
    /// Set before `ended`, once its end is on the way to the log or is found there.
    pub is_end_logged: AtomicBool,
    /// The position in the ring up to which its events were logged ahead of the other runs'.
    pub logged_ahead: AtomicU64,
    /// Why its calls are refused, if its state could not be rebuilt.
    pub damage: OnceLock<String>,
    connections: Arc<Semaphore>,
    /// One for each call that is under way.
    pub slots: Semaphore,
    request_bytes: Semaphore,
}

impl Run {
    pub fn new(record: RunRecord, manifest: &ManifestInfo, broker: &Arc<Broker>) -> Result<Arc<Self>> {
        let mounts = Mounts::parse(&record.mountinfo).context("cannot read the run's mounts")?;
        let redaction = broker.redactor.admit(&record)?;
        let evaluator = Arc::clone(&manifest.evaluator);
        let (manifest_sha256, worker_socket) = (manifest.sha256.clone(), record.id.worker_socket(&broker.home));
        let (limits, parent) = (&record.sealed.limits, broker.parent_of(&record));
        let calls = Budget::new(limits.calls, parent.as_ref().map(|parent| Arc::clone(&parent.context.calls)));
        let tokens = Budget::new(limits.tokens, parent.map(|parent| Arc::clone(&parent.tokens)));
        let services = |record: &RunRecord, run: &Weak<Self>| Services {
            witness: Arc::clone(&broker.line) as _,
            log: broker.log.clone(),
            run_egress: run_egress::open(broker, record, run.clone()),
            authority: Arc::new(family::Link(Arc::clone(broker))),
            children: Children::default(),
            post: Arc::clone(broker) as _,
        };
        Ok(Arc::new_cyclic(|run| Self {
            gauge: UsageSource::of(&record),
            first_judge: Arc::clone(&evaluator),
            requests: Requests::default(),
            births: watch::Sender::default(),
            tokens,
            bygone: Default::default(),
            context: {
                let services = services(&record, run);
                Arc::new(Context::new(record, evaluator, worker_socket, calls, services))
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
            slots: Semaphore::new(MAX_CALLS_AT_ONCE),
            request_bytes: Semaphore::new(MAX_MESSAGE_BYTES),
        }))
    }

    pub fn record(&self) -> &RunRecord {
        &self.context.record
    }

    /// Its calls and its tokens.
    pub(crate) fn budgets(&self) -> [&Budget; 2] {
        [&self.context.calls, &self.tokens]
    }

    pub(crate) fn next_call_id(&self) -> u64 {
        self.last_call_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub(crate) fn admit_connection(&self) -> Result<OwnedSemaphorePermit, String> {
        Arc::clone(&self.connections).try_acquire_owned().map_err(|_| BUSY.into())
    }

    /// Waits until the run's open requests, with one more of `len` bytes, are together no larger than one
    /// message may be. That bounds the broker's memory for each run.
    pub(crate) async fn room_for(&self, len: u32) -> Option<SemaphorePermit<'_>> {
        self.request_bytes.acquire_many(len).await.ok()
    }

    pub fn event(&self, kind: Kind) -> Event {
        self.events_since_checkpoint.fetch_add(1, Ordering::Relaxed);
        let record = self.record();
        Event {
            run_id: record.id.to_string(),
            uid: record.uid,
            enforcement: record.tier.name().into(),
            scope: record.scope.clone(),
            kind: Some(kind),
            ..Event::default()
        }
    }

    pub(crate) fn start_event(&self, manifest: &str) -> Event {
        let record = self.record();
        let started = self.event(Kind::RunStarted(proto::RunStarted {
            user: record.user.clone(),
            command: self.redaction.command.clone(),
            workspace: text::from_os(&record.sealed.workspace),
            manifest: manifest.into(),
            engine: record.is_engine(),
            manifest_sha256: self.manifest_sha256.clone(),
            variables_sha256: self.variables_digest(),
            not_enforced: record.not_enforced.clone(),
            attachment: record.attachment.map(|attachment| attachment.name().into()).unwrap_or_default(),
            recording: record.sealed.recording.map(Recording::name).unwrap_or_default().into(),
            parent_run_id: record.parent_id().map(|parent| parent.to_string()).unwrap_or_default(),
            identity: record.agent.clone().map(|agent| agent.name).unwrap_or_default(),
        }));
        Event { time_unix_nano: record.started_unix_nano, ..started }
    }

    /// Lets `agsh diff` tell whether two runs had the same values in `env.set`. It is empty if none is hidden.
    fn variables_digest(&self) -> String {
        let (sealed, engine) = (&self.record().sealed, self.record().sealed.for_engine());
        let variables = [sealed].into_iter().chain(&engine).flat_map(|sealed| &sealed.env_set);
        let (workspace, run_id) = (text::from_os(&sealed.workspace), self.record().id.to_string());
        let hidden = variables.filter(|(name, value)| redacted::hides_variable(sealed, name, value));
        let lines: Vec<_> =
            hidden.map(|(name, value)| format!("{name}={}", portable(value, &workspace, &run_id))).collect();
        if lines.is_empty() { String::new() } else { self.redaction.key.digest(&lines.join("\0")) }
    }

    pub fn describe(&self) -> proto::Run {
        let record = self.record();
        proto::Run {
            run_id: record.id.to_string(),
            uid: record.uid,
            user: record.user.clone(),
            command: self.redaction.command.clone(),
            workspace: text::from_os(&record.sealed.workspace),
            enforcement: record.tier.name().into(),
            manifest_sha256: self.manifest_sha256.clone(),
            started_unix_nano: record.started_unix_nano,
            scope: self.redaction.scope.clone(),
            pid: record.worker.pid.cast_unsigned(),
            parent_run_id: record.parent_id().map(|parent| parent.to_string()).unwrap_or_default(),
            state: if *self.paused.borrow() { "paused" } else { "running" }.into(),
            identity: record.agent.clone().map(|agent| agent.name).unwrap_or_default(),
            engine: record.is_engine(),
            ..proto::Run::default()
        }
    }
}
