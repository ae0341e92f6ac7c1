//! Verbs that ask for rights, and that pass rights on to children.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::processes::{MAX_WAIT_SECONDS, millis, program};
use super::{Call, Context, Effect, Entry, Failure, Hint, Object, Refusal, Verb, entry, is_default};
use crate::enforcer::messages::{Lineage, RunId, Spawn};
use crate::error::lock;
use crate::policy::Source;
use crate::proto::{self, CapabilityRequest, Denial};
use crate::text;
use crate::worker::messages::{Follow, Job, JobOutput, JobState};

/// Children that a run can still wait for. The worker keeps the output of fewer jobs than this.
const MAX_REMEMBERED: usize = 1024;
/// Of a child's output, in one result.
const PAGE_BYTES: usize = 32 << 10;
/// The order for a child goes on a command line, where the kernel allows one argument 128 KiB.
const MAX_ORDER_BYTES: usize = 100 << 10;

/// The broker's part in these verbs.
#[tonic::async_trait]
pub trait Authority: Send + Sync {
    async fn ask(&self, run: RunId, manifest: Object, reason: String) -> Result<CapabilityRequest, Failure>;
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
    async fn born(&self, lineage: Lineage) -> Option<RunId>;
    async fn denials(&self, run: RunId) -> Vec<Denial>;
}

/// Each child that a verb started, with the job that is its caller. The newest is last.
#[derive(Default)]
pub struct Children(Mutex<VecDeque<(RunId, String)>>);

impl Children {
    fn add(&self, child: RunId, job_id: String) {
        let mut children = lock(&self.0);
        if children.len() == MAX_REMEMBERED {
            children.pop_front();
        }
        children.push_back((child, job_id));
    }
}

pub fn entries() -> Vec<Entry> {
    vec![
        entry::<RequestCapability>(),
        entry::<GetRequest>(),
        entry::<SpawnAgent>(),
        entry::<WaitAgent>(),
        entry::<GrantChild>(),
    ]
}

fn wait(seconds: u32) -> Duration {
    Duration::from_secs(seconds.min(MAX_WAIT_SECONDS).into())
}

#[derive(Serialize, JsonSchema)]
pub struct Verdict {
    id: String,
    status: String,
    #[serde(skip_serializing_if = "is_default")]
    until: String,
    #[serde(skip_serializing_if = "is_default")]
    note: String,
}

impl From<CapabilityRequest> for Verdict {
    fn from(CapabilityRequest { id, status, until_unix_nano, note, .. }: CapabilityRequest) -> Self {
        let until = if until_unix_nano == 0 { String::new() } else { proto::rfc3339(until_unix_nano, 0) };
        Self { id, status, until, note }
    }
}

impl Verdict {
    fn suggest(&self) -> Vec<Hint> {
        let args = json!({ "id": self.id, "wait_seconds": 60 });
        (self.status == "pending")
            .then_some(Hint { tool: GetRequest::NAME, args, why: "wait for a decision" })
            .into_iter()
            .collect()
    }
}

const LOGGED: &[&str] = &["id", "status", "until"];

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RequestCapability {
    manifest: Object,
    reason: String,
}

impl Verb for RequestCapability {
    const NAME: &str = "request_capability";
    const DESCRIPTION: &str = "Ask a person for more rights, as a refusal's `request` shows. Returns at once.";
    const EFFECT: Effect = Effect::Settles;
    const LOGGED: &[&str] = LOGGED;
    const AT_THE_LIMIT: bool = true;
    type Output = Verdict;

    async fn call(self, call: &Call) -> Result<Verdict, Failure> {
        call.services.authority.ask(call.record.id, self.manifest, self.reason).await.map(Verdict::from)
    }

    fn suggest(status: &Verdict, _: &str) -> Vec<Hint> {
        status.suggest()
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GetRequest {
    id: String,
    #[serde(default)]
    wait_seconds: u32,
}

impl Verb for GetRequest {
    const NAME: &str = "get_request";
    const DESCRIPTION: &str = "Give a request's status, waiting while it is pending.";
    const EFFECT: Effect = Effect::Reads;
    const LOGGED: &[&str] = LOGGED;
    const AT_THE_LIMIT: bool = true;
    type Output = Verdict;

    fn timeout(&self) -> Option<Duration> {
        Some(Call::timeout_to_wait(wait(self.wait_seconds)))
    }

    async fn call(self, call: &Call) -> Result<Verdict, Failure> {
        let unknown = || Failure::Error(format!("this run has no request {}", text::clip(&self.id)));
        let mut requests = call.services.authority.requests(call.record.id).ok_or_else(unknown)?;
        let is_decided = |all: &Vec<CapabilityRequest>| {
            all.iter().all(|request| request.id != self.id || request.status != "pending")
        };
        drop(tokio::time::timeout(call.patience(wait(self.wait_seconds)), requests.wait_for(is_decided)).await);
        let request = requests.borrow().iter().find(|request| request.id == self.id).cloned();
        request.map(Verdict::from).ok_or_else(unknown)
    }

    fn suggest(status: &Verdict, _: &str) -> Vec<Hint> {
        status.suggest()
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GrantChild {
    id: String,
    #[serde(default)]
    seconds: u64,
    #[serde(default)]
    refuse: bool,
    #[serde(default)]
    note: String,
}

impl Verb for GrantChild {
    const NAME: &str = "grant_child";
    const DESCRIPTION: &str = "Answer a child's request, from rights that this run holds.";
    const EFFECT: Effect = Effect::Adds;
    const LOGGED: &[&str] = LOGGED;
    type Output = Verdict;

    fn target(&self, _: &Context) -> String {
        self.id.clone()
    }

    async fn call(self, call: &Call) -> Result<Verdict, Failure> {
        let Self { id, seconds, refuse, note } = self;
        call.services.authority.answer(call.record.id, id, (!refuse).then_some(seconds), note).await.map(Verdict::from)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SpawnAgent {
    argv: Vec<String>,
    role: Option<String>,
    manifest: Option<Object>,
    #[serde(default)]
    workspace: String,
    #[serde(default)]
    scope: BTreeMap<String, String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Child {
    run_id: String,
    job_id: String,
}

impl SpawnAgent {
    /// The command of a job that is the child's caller. So the child's output is kept as any job's is, and
    /// it ends with this run even while no service is there.
    fn command(self, call: &Call) -> Result<Vec<String>, String> {
        if self.argv.is_empty() || (self.role.is_none() && self.manifest.is_none()) {
            return Err("give argv, and a role or a manifest; a child is granted nothing by default".into());
        }
        let manifest = self
            .manifest
            .map(|manifest| Source::of_json(&manifest).map(Source::into_parts))
            .transpose()
            .map_err(|error| error.to_string())?;
        let workspace = if self.workspace.is_empty() {
            call.record.sealed.workspace.clone()
        } else {
            call.absolute(&self.workspace).into()
        };
        let spawn = Spawn {
            manifest,
            roles: self.role.into_iter().collect(),
            workspace,
            scope: self.scope,
            call_id: call.id,
            ..Spawn::default()
        };
        let order = serde_json::to_string(&spawn).map_err(|error| error.to_string())?;
        if order.len() > MAX_ORDER_BYTES {
            return Err(format!("a child's manifest and scope may have {MAX_ORDER_BYTES} bytes; use a role"));
        }
        let agsh = call.record.sealed.program().map(text::from_os).ok_or("the run has no agsh to start")?;
        Ok([agsh, "run".into(), "--order".into(), order, "--".into()].into_iter().chain(self.argv).collect())
    }
}

async fn follow(call: &Call, job_id: &str, offset: usize, patience: Duration) -> Result<JobOutput, Failure> {
    let max_bytes = if call.is_step { usize::MAX } else { PAGE_BYTES };
    let order = Follow {
        job_id: job_id.into(),
        offset,
        max_bytes,
        wait_millis: millis(patience),
        until: None,
        progress: false,
    };
    Ok(call.work(&Job::Follow(order)).await?.value)
}

impl Verb for SpawnAgent {
    const NAME: &str = "spawn_agent";
    const DESCRIPTION: &str = "Start a command as a child run, under a role or manifest inside this run's.";
    const EFFECT: Effect = Effect::Anything;
    const LOGGED: &[&str] = &["job_id", "role", "scope"];
    const RESTORES: Option<super::verb::Setting> = Some(|_, result| (format!("child {}", result["run_id"]), true));
    type Output = Child;

    fn target(&self, _: &Context) -> String {
        self.argv.first().cloned().unwrap_or_default()
    }

    async fn call(self, call: &Call) -> Result<Child, Failure> {
        let (target, argv) = (self.target(call), self.command(call).map_err(Failure::Error)?);
        let JobState { job_id, .. } = call.work(&Job::Start(program(call, argv, "/")?)).await?.value;
        let born = call.services.authority.born(Lineage { run: call.record.id, call_id: call.id, is_engine: false });
        let child = tokio::select! {
            biased;
            child = born => child.ok_or_else(|| Failure::Error("the run has ended".into()))?,
            ended = follow(call, &job_id, 0, call.time_left()) => {
                let why = text::clip(ended?.output.trim().trim_start_matches("agsh: "));
                return Err(Refusal::above_parent("spawn", &text::clip(&target), &why).into());
            }
        };
        call.services.children.add(child, job_id.clone());
        Ok(Child { run_id: child.to_string(), job_id })
    }

    fn suggest(child: &Child, _: &str) -> Vec<Hint> {
        vec![Hint {
            tool: WaitAgent::NAME,
            args: json!({ "run_id": child.run_id, "wait_seconds": 60 }),
            why: "wait for it",
        }]
    }

    fn restore(context: &Context, _: &str, result: &Value) {
        if let Some((child, job_id)) = result["run_id"].as_str().and_then(RunId::parse).zip(result["job_id"].as_str()) {
            context.services.children.add(child, job_id.into());
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WaitAgent {
    run_id: String,
    #[serde(default)]
    offset: usize,
    wait_seconds: Option<u32>,
}

#[derive(Serialize, JsonSchema)]
pub struct Progress {
    running: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    exit_code: Option<i32>,
    output: String,
    next_offset: usize,
    #[serde(skip_serializing_if = "is_default")]
    more: bool,
    /// Those that are pending, each with its id, reason and rights.
    requests: Vec<Value>,
    denials: Vec<String>,
}

impl WaitAgent {
    fn wait(&self) -> Duration {
        wait(self.wait_seconds.unwrap_or(60))
    }
}

impl Verb for WaitAgent {
    const NAME: &str = "wait_agent";
    const DESCRIPTION: &str = "Wait until a child ends or asks for rights, and give its output.";
    const EFFECT: Effect = Effect::Reads;
    const ITEM: &str = "run_id";
    const AT_THE_LIMIT: bool = true;
    type Output = Progress;

    fn target(&self, _: &Context) -> String {
        self.run_id.clone()
    }

    fn timeout(&self) -> Option<Duration> {
        Some(Call::timeout_to_wait(self.wait()))
    }

    async fn call(self, call: &Call) -> Result<Progress, Failure> {
        let known = lock(&call.services.children.0).iter().find(|(child, _)| child.to_string() == self.run_id).cloned();
        let (child, job_id) = known.ok_or_else(|| Failure::Error("this run has spawned no such child".into()))?;
        let mut requests = call.services.authority.requests(child);
        let is_pending = |request: &CapabilityRequest| request.status == "pending";
        let asks = async { requests.as_mut()?.wait_for(|all| all.iter().any(is_pending)).await.ok().map(drop) };
        let JobOutput { state, output, next_offset, more, .. } = tokio::select! {
            output = follow(call, &job_id, self.offset, call.patience(self.wait())) => output?,
            Some(()) = asks => follow(call, &job_id, self.offset, Duration::ZERO).await?,
        };
        let pending = requests.map(|all| all.borrow().clone()).into_iter().flatten().filter(is_pending);
        let requests = pending
            .map(|request| json!({ "id": request.id, "reason": request.reason, "rights": request.rights }))
            .collect();
        let denials = call.services.authority.denials(child).await.into_iter().map(|denial| denial.message).collect();
        Ok(Progress {
            running: state.running,
            exit_code: state.exit_code,
            output,
            next_offset,
            more,
            requests,
            denials,
        })
    }
}
