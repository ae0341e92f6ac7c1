//! What a verb has to work with: its run's manifest, session and worker.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use agsh_audit::Log;
use agsh_base::sync::lock;
use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_egress::{Budget, RunEgress};
use agsh_ipc::run::{RunId, RunRecord, Tier};
use agsh_policy::{Access, Decision, Evaluator};
use agsh_sys::clock;
use tokio::net::UnixStream;
use tokio::sync::{Semaphore, watch};

use crate::capabilities::Authority;
use crate::children::Children;
use crate::messages::Mailbox;
use crate::pipeline::MAX_AT_ONCE;
use crate::refusal::Refusal;
use crate::registry::{ALL, find};
use crate::results::Results;
use crate::session::Session;
use crate::verb::Entry;

/// Observations kept for calls that have not finished yet.
const MAX_OBSERVATIONS: usize = 512;

/// The origin of a denial by the resolver or the proxy, which cannot tell one of the run's commands from another.
pub const ANY_ORIGIN: u32 = u32::MAX;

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

#[derive(Clone)]
pub enum Observation {
    /// `recoverable` marks a refusal that programs often work around.
    Denied {
        origin: u32,
        refusal: Refusal,
        recoverable: bool,
    },
    LimitHit(String),
    DenialsLost(u64),
    /// A secret was found in a reply to one of the run's programs.
    Scrubbed(String),
}

/// Where to look for what the kernel saw of a job.
#[derive(Clone, Copy)]
pub struct JobOrigin {
    pub origin: u32,
    /// On the clock of [`Context::now`].
    pub since: Duration,
}

pub struct Context {
    /// Its manifest is the one that the run started with. [`Self::evaluator`] has what it holds now.
    pub record: RunRecord,
    pub services: Services,
    pub calls: Arc<Budget>,
    evaluator: watch::Sender<Arc<Evaluator>>,
    pub(super) session: Mutex<Session>,
    pub(super) results: Results,
    pub(super) pipelines: Semaphore,
    /// Held while the log is read for the run.
    pub(super) history: Arc<tokio::sync::Mutex<()>>,
    pub(super) worker_socket: PathBuf,
    /// A connection to the worker that no call is using.
    pub(super) idle: Mutex<Option<UnixStream>>,
    /// Each with its time since boot.
    observations: Mutex<VecDeque<(Duration, Observation)>>,
}

impl Context {
    pub fn new(
        record: RunRecord,
        evaluator: Arc<Evaluator>,
        worker_socket: PathBuf,
        calls: Arc<Budget>,
        services: Services,
    ) -> Self {
        Self {
            session: Mutex::new(Session::at(&record.sealed.workspace)),
            record,
            services,
            calls,
            evaluator: watch::Sender::new(evaluator),
            results: Results::default(),
            pipelines: Semaphore::new(MAX_AT_ONCE),
            history: Arc::default(),
            worker_socket,
            idle: Mutex::default(),
            observations: Mutex::default(),
        }
    }

    /// The clock of the kernel's events.
    pub fn now() -> Duration {
        clock::since_boot()
    }

    /// The rules in force.
    pub fn evaluator(&self) -> Arc<Evaluator> {
        Arc::clone(&self.evaluator.borrow())
    }

    /// Puts other rules in force for the verbs, and tells clients if that changes their list.
    pub fn set_evaluator(&self, evaluator: Arc<Evaluator>) {
        self.evaluator.send_replace(evaluator);
    }

    pub fn evaluators(&self) -> watch::Receiver<Arc<Evaluator>> {
        self.evaluator.subscribe()
    }

    /// The verbs that the run holds now.
    pub fn verbs(&self) -> impl Iterator<Item = &'static Entry> + use<> {
        let evaluator = self.evaluator();
        ALL.iter().filter(move |entry| evaluator.sealed().verbs.contains(&entry.spec.name))
    }

    pub fn verb_names(&self) -> Vec<String> {
        self.verbs().map(|entry| entry.spec.name.clone()).collect()
    }

    pub fn authorize(&self, verb: &str) -> Result<&'static Entry, Box<Refusal>> {
        let held = self.verbs().find(|entry| entry.spec.name == verb);
        held.ok_or_else(|| Box::new(Refusal::of_verb(&text::clip(verb), find(verb).is_some(), &self.verb_names())))
    }

    /// What the rules say of a real path. That of a directory may end in a slash.
    pub fn decide(&self, path: PathBuf, need: Rights) -> Decision {
        match self.record.tier {
            Tier::Bpf => self.evaluator().decide(&Access::Path { path, need }),
            Tier::Landlock => {
                let (is_directory, path) =
                    (path.as_os_str().as_encoded_bytes().ends_with(b"/"), path.components().as_path());
                if is_directory && self.record.sealed.private_dir_of(path).is_none() {
                    return self.evaluator().decide_file(path, &[], need, true);
                }
                self.evaluator().decide_unmounted(path, &self.record.id.temporary_directory(), need)
            }
        }
    }

    pub fn cwd(&self) -> String {
        lock(&self.session).cwd.clone()
    }

    /// A path as an agent gives it, made absolute. `..` is left for the kernel, which knows of links.
    pub fn absolute(&self, path: &str) -> String {
        let joined = match Path::new(path).strip_prefix("~") {
            Ok(rest) => Path::new(&text::from_path(&self.record.sealed.home)).join(rest),
            Err(_) => Path::new(&self.cwd()).join(path),
        };
        text::from_os(joined.components().collect::<PathBuf>())
    }

    pub fn observe(&self, time: Duration, observation: Observation) {
        let mut observations = lock(&self.observations);
        if observations.len() == MAX_OBSERVATIONS {
            observations.pop_front();
        }
        observations.push_back((time, observation));
    }

    /// What the kernel saw of one job, and of the run's limits while it ran.
    pub(crate) async fn observed(&self, trail: JobOrigin) -> Vec<Observation> {
        if !self.services.witness.flush_events_of(self.record.id).await {
            let late = "agsh did not get the kernel's reports in time, so `denials` may lack some";
            self.observe(trail.since, Observation::LimitHit(late.into()));
        }
        let concerns = |(time, observation): &&(Duration, Observation)| {
            *time >= trail.since
                && !matches!(observation, Observation::Denied { origin, .. } if ![trail.origin, ANY_ORIGIN].contains(origin))
        };
        lock(&self.observations).iter().filter(concerns).map(|(_, observation)| observation.clone()).collect()
    }
}
