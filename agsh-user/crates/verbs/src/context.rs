//! What a verb runs with: the state of its run ([`Context`]) and of its call ([`Call`]).
//!
//! A context lists the verbs' entries, an [`Entry`] prepares a call, and a call holds its context. These types refer to
//! one another, so they share this file.

use std::collections::VecDeque;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use agsh_api::result_limit::ResultLimit;
use agsh_api::verb_spec::{Object, VerbSpec};
use agsh_base::sync::lock;
use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_egress::Budget;
use agsh_ipc::run::{RunRecord, Tier};
use agsh_policy::{Access, Decision, Evaluator, ToolServer, split_tool_verb};
use agsh_sys::clock;
use agsh_tools::Tool;
use futures_util::future::BoxFuture;
use serde_json::Value;
use tokio::sync::{Semaphore, watch};
use tokio::time::Instant;

use crate::answer::Answer;
use crate::failure::Failure;
use crate::observation::{ANY_ORIGIN, JobOrigin, Observation};
use crate::results::store::{self, ResultCache};
use crate::services::Services;
use crate::session_state::Session;

/// The limit on observations that are buffered for calls in progress.
const MAX_OBSERVATIONS: usize = 512;
/// The most denials that a model is told of after one call of its own tool.
const MAX_TOLD: usize = 5;
/// The limit for one run, because each pipeline may hold the results of several steps in memory. Further ones wait.
const MAX_CONCURRENT_PIPELINES: usize = 4;
/// The time that a waiting verb reserves before its deadline to return a result.
const REPLY_MARGIN: Duration = Duration::from_millis(500);

/// The state that all calls of one run share.
pub struct Context {
    /// The run's record, with the manifest that it started with. [`Self::evaluator`] has the rules currently in force.
    pub record: RunRecord,
    pub services: Services,
    /// The run's budget of calls.
    pub calls: Arc<Budget>,
    registry: &'static Registry,
    evaluator: watch::Sender<Arc<Evaluator>>,
    pub(super) session: Mutex<Session>,
    pub(super) results: ResultCache,
    pub(super) pipelines: Semaphore,
    /// Held while `get_history` reads the log, so that a run has one reader at a time.
    pub(super) history: Arc<tokio::sync::Mutex<()>>,
    /// The time of the latest observation that [`Self::take_new_denials`] has looked at.
    denials_told: Mutex<Duration>,
    /// Recent observations, each with its time since boot.
    observations: Mutex<VecDeque<(Duration, Observation)>>,
}

impl Context {
    /// `registry` is [`crate::registry::all`]. It is passed in because the verbs in it depend on this type.
    pub fn new(
        registry: &'static Registry,
        record: RunRecord,
        evaluator: Arc<Evaluator>,
        calls: Arc<Budget>,
        services: Services,
    ) -> Self {
        Self {
            session: Mutex::new(Session::at(&record.sealed.workspace)),
            record,
            services,
            calls,
            registry,
            evaluator: watch::Sender::new(evaluator),
            results: ResultCache::default(),
            pipelines: Semaphore::new(MAX_CONCURRENT_PIPELINES),
            history: Arc::default(),
            observations: Mutex::default(),
            denials_told: Mutex::default(),
        }
    }

    /// Returns the time since boot, which is the clock that kernel events use.
    pub fn now() -> Duration {
        clock::since_boot()
    }

    /// Returns the evaluator for the rules currently in force.
    pub fn evaluator(&self) -> Arc<Evaluator> {
        Arc::clone(&self.evaluator.borrow())
    }

    /// Replaces the rules that verbs use. Clients are notified if that changes the list of verbs.
    pub fn set_evaluator(&self, evaluator: Arc<Evaluator>) {
        self.evaluator.send_replace(evaluator);
    }

    pub fn evaluators(&self) -> watch::Receiver<Arc<Evaluator>> {
        self.evaluator.subscribe()
    }

    /// Returns the verbs that the run's manifest and grants give. Those that a switch has taken stay listed, so that a
    /// call learns why.
    pub fn verbs(&self) -> Vec<Arc<Entry>> {
        let evaluator = self.evaluator();
        let sealed = evaluator.sealed();
        let mut verbs: Vec<_> =
            self.registry.entries.iter().filter(|entry| sealed.has_verb(&entry.spec.name)).cloned().collect();
        for (name, rules) in &sealed.servers {
            let tools = self.services.servers.get(name).map(|server| server.tools()).unwrap_or_default();
            let is_held = |tool: &&Arc<Tool>| {
                rules.has_tool(tool.short_name())
                    && rules.autonomy_for(tool.is_read_only(rules)) <= sealed.limits.autonomy()
            };
            verbs.extend(tools.iter().filter(is_held).map(|tool| Arc::new((self.registry.of_tool)(rules, tool))));
        }
        verbs
    }

    /// Looks up a verb by name, whether or not the run holds it.
    pub(crate) fn find_verb(&self, name: &str) -> Option<Arc<Entry>> {
        let Some((server, _)) = split_tool_verb(name) else {
            return self.registry.entries.iter().find(|entry| entry.spec.name == name).cloned();
        };
        let tool = self.services.servers.get(server)?.tools().into_iter().find(|tool| tool.verb == name)?;
        Some(Arc::new((self.registry.of_tool)(self.evaluator().sealed().servers.get(server)?, &tool)))
    }

    pub fn verb_names(&self) -> Vec<String> {
        self.verbs().iter().map(|entry| entry.spec.name.clone()).collect()
    }

    /// Evaluates the rules for `path`, which must have no symlinks. A trailing slash marks a directory.
    pub(crate) fn decide(&self, path: PathBuf, need: Rights) -> Decision {
        match self.record.tier {
            Tier::Bpf => self.evaluator().decide(&Access::Path { path, need }),
            Tier::Landlock => {
                let is_directory = path.as_os_str().as_encoded_bytes().ends_with(b"/");
                let path = path.components().as_path();
                if is_directory && self.record.sealed.private_dir_of(path).is_none() {
                    return self.evaluator().decide_file(path, &[], need, true);
                }
                self.evaluator().decide_unmounted(path, &self.record.id.temporary_directory(), need)
            }
        }
    }

    pub(crate) fn cwd(&self) -> String {
        lock(&self.session).cwd.clone()
    }

    /// Makes an agent's path absolute, and expands a leading `~`. `..` is left for the kernel to resolve, because its
    /// meaning depends on symlinks.
    pub(crate) fn absolute(&self, path: &str) -> String {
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

    /// Returns the messages of the run's latest denials since the last call, for a model whose own tool was denied.
    pub async fn take_new_denials(&self) -> Vec<String> {
        self.services.event_sync.flush_events_of(self.record.id).await;
        let mut told = lock(&self.denials_told);
        let new: Vec<_> = lock(&self.observations).iter().filter(|(time, _)| *time > *told).cloned().collect();
        *told = new.iter().map(|(time, _)| *time).max().unwrap_or(*told);
        let mut messages = Vec::new();
        for (_, observation) in new.into_iter().rev() {
            let message = match observation {
                Observation::Denied { refusal, recoverable: false, .. } => refusal.with_advice(self).message,
                Observation::LimitHit(message) | Observation::Scrubbed(message) => message,
                _ => continue,
            };
            if messages.len() < MAX_TOLD && !messages.contains(&message) {
                messages.insert(0, message);
            }
        }
        messages
    }

    /// Returns one job's denials, and the run-wide observations since that job started.
    pub(crate) async fn observed(&self, job_origin: JobOrigin) -> Vec<Observation> {
        if !self.services.event_sync.flush_events_of(self.record.id).await {
            let late = "agsh did not get the kernel's reports in time, so `denials` may lack some";
            self.observe(job_origin.since, Observation::LimitHit(late.into()));
        }
        let is_relevant = |(time, observation): &&(Duration, Observation)| {
            let is_for_this_job = match observation {
                Observation::Denied { origin, .. } => *origin == job_origin.origin || *origin == ANY_ORIGIN,
                _ => true,
            };
            *time >= job_origin.since && is_for_this_job
        };
        lock(&self.observations).iter().filter(is_relevant).map(|(_, observation)| observation.clone()).collect()
    }
}

/// The channel for a call's progress messages, of which only the latest is kept. The default discards them.
#[derive(Clone, Default)]
pub struct Progress(pub Option<watch::Sender<String>>);

/// Lets a call, such as a pipeline, make further calls through the broker's normal call path.
pub trait StepRunner: Send + Sync {
    /// Authorizes, charges, logs and executes a call, and returns its complete result. Dropping the future cancels it.
    fn step(&self, verb: &str, arguments: Object) -> BoxFuture<'static, Result<Object, Failure>>;

    /// Like [`Self::step`], but without authorization, for a step that only transforms data.
    fn transform(
        &self,
        name: &'static str,
        arguments: Object,
        work: Prepared,
    ) -> BoxFuture<'static, Result<Object, Failure>>;
}

/// One call of a verb. It dereferences to its run's [`Context`].
pub struct Call {
    pub context: Arc<Context>,
    pub id: u64,
    /// Whether another call made this one. If so, the result goes to that call and not to a model.
    pub is_step: bool,
    pub result_limit: ResultLimit,
    pub deadline: Instant,
    pub progress: Progress,
    pub steps: Box<dyn StepRunner>,
}

impl Deref for Call {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.context
    }
}

impl Call {
    /// Returns the handle by which later calls can refer to this call's result.
    pub(crate) fn handle(&self) -> String {
        store::handle(self.id)
    }

    pub(crate) fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// Returns the [`crate::verb::Verb::timeout`] for a verb that is asked to wait for `requested`.
    pub(crate) fn timeout_for_wait(requested: Duration) -> Duration {
        requested.saturating_add(Duration::from_secs(30))
    }

    /// Returns how much of `requested` the verb can spend waiting and still return before its deadline.
    pub(crate) fn wait_budget(&self, requested: Duration) -> Duration {
        requested.min(self.time_left().saturating_sub(REPLY_MARGIN))
    }

    pub(crate) fn report_progress(&self, message: impl FnOnce() -> String) {
        if let Some(sender) = &self.progress.0 {
            sender.send_replace(message());
        }
    }
}

/// How the list of a run's changes shows a call.
#[derive(Clone, Default)]
pub struct ChangeLabel {
    pub text: String,
    /// The path that the call changes, if it is only one.
    pub path: String,
}

impl ChangeLabel {
    pub(crate) fn of_path(context: &Context, path: &str) -> Self {
        Self { text: text::clip(path), path: context.absolute(path) }
    }

    pub(crate) fn of_command(argv: &[String]) -> Self {
        Self { text: text::clip(&text::command_line(argv)), path: String::new() }
    }
}

/// A call whose arguments have been validated, but which has not started.
pub struct Prepared {
    pub target: String,
    pub timeout: Option<Duration>,
    pub handles_deadline: bool,
    /// See [`crate::verb::Verb::ONLY_READS`].
    pub only_reads: bool,
    /// Set if the call may change files. See [`crate::verb::Verb::describe_change`].
    pub change: Option<ChangeLabel>,
    pub work: Box<dyn FnOnce(Call) -> BoxFuture<'static, Result<Answer, Failure>> + Send>,
}

/// Given a call's target and result, returns a key for the part of the session that the call changed, and whether it
/// set that part (true) or cleared it (false). Only the latest call for each key matters.
pub(crate) type SessionChange = fn(&str, &Value) -> (String, bool);

/// A type-erased verb. Most fields hold the constants of its [`crate::verb::Verb`] implementation.
pub struct Entry {
    pub spec: VerbSpec,
    pub logged: &'static [&'static str],
    pub list: Option<&'static str>,
    pub item: &'static str,
    pub allowed_at_limit: bool,
    pub restore: Option<fn(&Context, &str, &Value)>,
    pub setting: Option<SessionChange>,
    pub(crate) parse: fn(&Self, &Context, &Object) -> Result<Prepared, Failure>,
}

/// Every verb that exists, whether or not a run holds it.
pub struct Registry {
    pub(crate) entries: Vec<Arc<Entry>>,
    /// Makes the verb for a server's tool.
    pub(crate) of_tool: fn(&ToolServer, &Tool) -> Entry,
}

impl Entry {
    /// Validates `arguments` and prepares one call of the verb, with no fan-out.
    pub(crate) fn prepare_single(&self, context: &Context, arguments: &Object) -> Result<Prepared, Failure> {
        (self.parse)(self, context, arguments)
    }
}
