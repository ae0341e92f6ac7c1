//! A live run, as the broker knows it. All of this can be rebuilt from the enforcer's record and the log.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit, watch};

use super::described::Described;
use super::quota::Gauge;
use super::redact::RunRedaction;
use super::requests::Requests;
use super::{Broker, call, family, outlet};
use crate::audit::compare::portable;
use crate::audit::{Filter, Log};
use crate::budget::Budget;
use crate::enforcer::messages::{RunId, RunRecord};
use crate::error::{Doing as _, Result};
use crate::policy::{Judge, Mounts};
use crate::proto::event::Kind;
use crate::proto::{self, CallEnded, Event};
use crate::verbs::{self, Children, Context, Services};
use crate::wire::MAX_MESSAGE_BYTES;

/// Connections of one run to the agent door. Each client keeps two besides those of its calls.
const MAX_CONNECTIONS: usize = 256;

pub struct Run {
    pub context: Arc<Context>,
    pub gauge: Gauge,
    pub mounts: Mounts,
    pub manifest_sha256: String,
    /// As in [`Described`]. Standing approvals are kept under it.
    pub exact_sha256: String,
    pub redaction: RunRedaction,
    /// Becomes true once the run's end is in the log.
    pub ended: watch::Sender<bool>,
    pub paused: watch::Sender<bool>,
    pub requests: Requests,
    /// The rules of its manifest, with no grant.
    pub first_judge: Arc<Judge>,
    /// Its latest children, each with the call that started it.
    pub births: watch::Sender<VecDeque<(u64, RunId)>>,
    pub tokens: Arc<Budget>,
    /// What descendants who have ended spent of each of [`Self::budgets`].
    pub bygone: [AtomicU64; 2],
    last_call_id: AtomicU64,
    connections: Arc<Semaphore>,
    /// One for each call that is under way.
    pub slots: Semaphore,
    request_bytes: Semaphore,
}

impl Run {
    pub fn new(record: RunRecord, manifest: &Described, broker: &Arc<Broker>) -> Result<Arc<Self>> {
        let mounts = Mounts::parse(&record.mountinfo).doing("read the run's mounts")?;
        let redaction = broker.redactor.admit(&record)?;
        let judge = Arc::clone(&manifest.judge);
        let (manifest_sha256, worker_socket) = (manifest.sha256.clone(), record.id.worker_socket(&broker.home));
        let (limits, parent) = (&record.sealed.limits, broker.parent_of(&record));
        let calls = Budget::new(limits.calls, parent.as_ref().map(|parent| Arc::clone(&parent.context.calls)));
        let tokens = Budget::new(limits.tokens, parent.map(|parent| Arc::clone(&parent.tokens)));
        let services = |record: &RunRecord, run: &Weak<Self>| Services {
            witness: Arc::clone(&broker.line) as _,
            log: broker.log.clone(),
            outlet: outlet::open(broker, record, run.clone()),
            authority: Arc::new(family::Link(Arc::clone(broker))),
            children: Children::default(),
            post: Arc::clone(broker) as _,
        };
        Ok(Arc::new_cyclic(|run| Self {
            gauge: Gauge::of(&record),
            first_judge: Arc::clone(&judge),
            requests: Requests::default(),
            births: watch::Sender::default(),
            tokens,
            bygone: Default::default(),
            context: {
                let services = services(&record, run);
                Arc::new(Context::new(record, judge, worker_socket, calls, services))
            },
            mounts,
            manifest_sha256,
            exact_sha256: manifest.exact_sha256.clone(),
            redaction,
            ended: watch::Sender::new(false),
            paused: watch::Sender::new(false),
            last_call_id: AtomicU64::new(0),
            connections: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            slots: Semaphore::new(super::agent::MAX_CALLS_AT_ONCE),
            request_bytes: Semaphore::new(MAX_MESSAGE_BYTES),
        }))
    }

    pub fn record(&self) -> &RunRecord {
        &self.context.record
    }

    /// Its calls and its tokens.
    pub fn budgets(&self) -> [&Budget; 2] {
        [&self.context.calls, &self.tokens]
    }

    pub fn next_call_id(&self) -> u64 {
        self.last_call_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub fn admit_connection(&self) -> Result<OwnedSemaphorePermit, String> {
        Arc::clone(&self.connections).try_acquire_owned().map_err(|_| super::agent::BUSY.into())
    }

    /// Waits until the run's open requests, with one more of `len` bytes, are together no larger than one
    /// message may be. That bounds the broker's memory for each run.
    pub async fn room_for(&self, len: u32) -> Option<SemaphorePermit<'_>> {
        self.request_bytes.acquire_many(len).await.ok()
    }

    pub fn event(&self, kind: Kind) -> Event {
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

    /// The events that bring the log up to date with this run: its start if it is new, and otherwise the
    /// ends of the calls that an earlier broker left open. The session is restored on the way.
    pub fn resume(&self, log: &Log, manifest: &str) -> Result<Vec<Event>> {
        const PAGE: usize = 1000;
        let record = self.record();
        if log.last(&record.id.to_string(), "run_started").doing("read the log")?.is_none() {
            let started = self.event(Kind::RunStarted(proto::RunStarted {
                user: record.user.clone(),
                command: self.redaction.command.clone(),
                workspace: crate::text::from_os(&record.sealed.workspace),
                manifest: manifest.into(),
                engine: record.is_engine(),
                manifest_sha256: self.manifest_sha256.clone(),
                variables_sha256: self.variables_digest(),
                not_enforced: record.not_enforced.clone(),
                attachment: record.attachment.map(|attachment| attachment.name().into()).unwrap_or_default(),
                recording: record.sealed.recording.map(crate::policy::Recording::name).unwrap_or_default().into(),
                parent_run_id: record.parent_id().map(|parent| parent.to_string()).unwrap_or_default(),
                identity: record.agent.clone().map(|agent| agent.name).unwrap_or_default(),
            }));
            return Ok(vec![Event { time_unix_nano: record.started_unix_nano, ..started }]);
        }
        let pruned = log.last_pruning().doing("read the log")?.live_runs;
        if let Some(dropped) = pruned.iter().find(|run| run.run_id == record.id.to_string()) {
            self.last_call_id.store(dropped.last_call_id, Ordering::Relaxed);
            self.context.calls.restore(dropped.calls);
            self.tokens.restore(dropped.tokens);
        }
        let kinds = vec!["call_started".into(), "call_ended".into(), "model_call".into()];
        let mut filter = Filter { run_id: Some(record.id.to_string()), kinds, ..Filter::default() };
        let mut open = BTreeMap::new();
        loop {
            let page = log.read(&filter, PAGE).doing("read the log")?;
            let Some(last) = page.last() else { break };
            filter.from_seq = last.seq + 1;
            for kind in page.into_iter().filter_map(|event| event.kind) {
                self.replay(kind, &mut open);
            }
        }
        self.context.calls.restore(open.len() as u64);
        let interrupted = |ended| CallEnded { error: "agsh's services stopped during the call".into(), ..ended };
        Ok(open.into_values().map(|ended| self.event(Kind::CallEnded(interrupted(ended)))).collect())
    }

    /// Lets `agsh diff` tell whether two runs had the same values in `env.set`. It is empty if none is hidden.
    fn variables_digest(&self) -> String {
        let (sealed, engine) = (&self.record().sealed, self.record().sealed.for_engine());
        let variables = [sealed].into_iter().chain(&engine).flat_map(|sealed| &sealed.env_set);
        let (workspace, run_id) = (crate::text::from_os(&sealed.workspace), self.record().id.to_string());
        let hidden = variables.filter(|(name, value)| sealed.hides_variable(name, value));
        let lines: Vec<_> =
            hidden.map(|(name, value)| format!("{name}={}", portable(value, &workspace, &run_id))).collect();
        if lines.is_empty() { String::new() } else { self.redaction.key.digest(&lines.join("\0")) }
    }

    fn replay(&self, kind: Kind, open: &mut BTreeMap<u64, CallEnded>) {
        match kind {
            Kind::CallStarted(started) => {
                self.last_call_id.fetch_max(started.call_id, Ordering::Relaxed);
                open.insert(started.call_id, call::ending(&started));
            }
            Kind::CallEnded(ended) => {
                open.remove(&ended.call_id);
                self.context.calls.restore(ended.was_charged().into());
                if let Some(restore) = verbs::find(&ended.verb).and_then(|entry| entry.restore)
                    && let Ok(result) = serde_json::from_str(&ended.result)
                {
                    restore(&self.context, &ended.target, &result);
                }
            }
            Kind::ModelCall(call) => self.tokens.restore(call.tokens()),
            _ => {}
        }
    }

    pub fn describe(&self) -> proto::Run {
        let record = self.record();
        proto::Run {
            run_id: record.id.to_string(),
            uid: record.uid,
            user: record.user.clone(),
            command: self.redaction.command.clone(),
            workspace: crate::text::from_os(&record.sealed.workspace),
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
