//! The broker's state for one live run. All of it can be rebuilt from the enforcer's record and the log.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use agsh_api::agent_socket::BUSY;
use agsh_api::proto::event::Kind;
use agsh_api::proto::{self, Event, Process};
use agsh_base::error::Result;
use agsh_base::text;
use agsh_compare::history::portable;
use agsh_egress::{Budget, Requester};
use agsh_ipc::run::{RunId, RunRecord};
use agsh_jobs::details::SocketHolder;
use agsh_manifest::redacted;
use agsh_policy::{Evaluator, Mounts, Recording};
use agsh_redact::RunRedaction;
use agsh_sys::clock;
use agsh_sys::process::PidFd;
use agsh_verbs::Context;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit, watch};

use crate::execs::Execs;
use crate::requests::run_state::RunRequests;
use crate::switch_state::RunSwitches;
use crate::usage_source::UsageSource;

pub(crate) struct Run {
    pub context: Arc<Context>,
    pub usage: UsageSource,
    pub mounts: Mounts,
    pub manifest_sha256: String,
    /// See [`ManifestInfo::exact_sha256`](crate::manifest_info::ManifestInfo::exact_sha256). Standing approvals are
    /// keyed on it.
    pub exact_sha256: String,
    pub redaction: RunRedaction,
    /// Becomes true once the run's end is in the log.
    pub ended: watch::Sender<bool>,
    pub paused: watch::Sender<bool>,
    pub requests: RunRequests,
    pub switches: RunSwitches,
    /// The evaluator for the manifest alone, without grants.
    pub base_evaluator: Arc<Evaluator>,
    /// The run's latest children, each with the id of the call that started it.
    pub started_children: watch::Sender<VecDeque<(u64, RunId)>>,
    pub tokens: Arc<Budget>,
    /// What descendants that have ended spent from each of [`Self::budgets`].
    pub spent_by_ended_children: [AtomicU64; 2],
    pub last_call_id: AtomicU64,
    pub events_since_checkpoint: AtomicU64,
    /// Set once the run's end event is queued for the log or is found there, which is before `ended` is set.
    pub is_end_logged: AtomicBool,
    /// The ring position up to which this run's events were logged ahead of other runs' events.
    pub logged_ahead: AtomicU64,
    /// Set if the run's state could not be rebuilt. Its calls are then refused with this message.
    pub damage: OnceLock<String>,
    pub connections: Arc<Semaphore>,
    /// One permit for each call in progress.
    pub call_slots: Semaphore,
    pub request_bytes: Semaphore,
    pub execs: Mutex<Execs>,
}

impl Run {
    pub(crate) fn record(&self) -> &RunRecord {
        &self.context.record
    }

    /// Returns the budgets for calls and for model tokens, in that order.
    pub(crate) fn budgets(&self) -> [&Budget; 2] {
        [&self.context.calls, &self.tokens]
    }

    pub(crate) fn next_call_id(&self) -> u64 {
        self.last_call_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub(crate) fn try_accept_connection(&self) -> Result<OwnedSemaphorePermit, String> {
        Arc::clone(&self.connections).try_acquire_owned().map_err(|_| BUSY.into())
    }

    /// Waits until the run's open requests, with `len` more bytes, together fit the size of one message. This bounds
    /// the broker's memory for each run.
    pub(crate) async fn reserve_request_bytes(&self, len: u32) -> Option<SemaphorePermit<'_>> {
        self.request_bytes.acquire_many(len).await.ok()
    }

    pub(crate) fn event(&self, kind: Kind) -> Event {
        self.events_since_checkpoint.fetch_add(1, Ordering::Relaxed);
        let record = self.record();
        Event {
            run_id: record.id.to_string(),
            uid: record.uid,
            enforcement: record.enforcement().into(),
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
            server: record.server.clone().unwrap_or_default(),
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

    /// Returns a keyed digest of the hidden values in `env.set`, by which `agsh diff` tells whether two runs had the
    /// same. It is empty if no value is hidden.
    fn variables_digest(&self) -> String {
        let sealed = &self.record().sealed;
        let variables = sealed.rights_of_all_sandboxes().flat_map(|sealed| &sealed.env_set);
        let workspace = text::from_os(&sealed.workspace);
        let run_id = self.record().id.to_string();
        let hidden = variables.filter(|(name, value)| redacted::hides_variable(sealed, name, value));
        let lines: Vec<_> =
            hidden.map(|(name, value)| format!("{name}={}", portable(value, &workspace, &run_id))).collect();
        if lines.is_empty() { String::new() } else { self.redaction.key.digest(&lines.join("\0")) }
    }

    /// Turns the worker's description of a process, with the pidfds that came with it, into a requester.
    pub(crate) fn requester_of(
        &self,
        SocketHolder { name, origin, thread }: SocketHolder,
        fds: Vec<OwnedFd>,
    ) -> Option<Requester> {
        let origins = &self.context.services.worker.origins;
        let mut pids = fds.into_iter().map(|fd| PidFd::from(fd).pid());
        let process = Some(Process { pid: pids.next()??, name: text::clip(&name) });
        let call_id = origins.find_process(origin, Some(thread), clock::since_boot()).map_or(0, |it| it.call_id);
        let command_pid = if call_id == 0 { pids.next().flatten().unwrap_or(0) } else { 0 };
        Some(Requester { process, call_id, command_pid, origin: Some(origin), ..Requester::default() })
    }

    pub(crate) fn describe(&self) -> proto::Run {
        let record = self.record();
        proto::Run {
            run_id: record.id.to_string(),
            uid: record.uid,
            user: record.user.clone(),
            command: self.redaction.command.clone(),
            workspace: text::from_os(&record.sealed.workspace),
            enforcement: record.enforcement().into(),
            manifest_sha256: self.manifest_sha256.clone(),
            started_unix_nano: record.started_unix_nano,
            scope: self.redaction.scope.clone(),
            pid: record.worker.pid.cast_unsigned(),
            parent_run_id: record.parent_id().map(|parent| parent.to_string()).unwrap_or_default(),
            state: if *self.paused.borrow() { "paused" } else { "running" }.into(),
            identity: record.agent.clone().map(|agent| agent.name).unwrap_or_default(),
            engine: record.is_engine(),
            server: record.server.clone().unwrap_or_default(),
            ..proto::Run::default()
        }
    }
}
