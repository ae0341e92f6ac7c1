//! Verbs that start a child run, and wait for it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use agsh_api::proto::CapabilityRequest;
use agsh_api::verb_spec::Object;
use agsh_base::text;
use agsh_ipc::launch::Spawn;
use agsh_ipc::run::{ParentRun, RunId};
use agsh_jobs::details::{FollowRequest, JobOutput, JobState};
use agsh_jobs::job::{self, Job};
use agsh_policy::Source;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::answer::Hint;
use crate::context::{Call, ChangeLabel, Context, SessionChange};
use crate::failure::Failure;
use crate::jobs::{page_bytes, program};
use crate::json::is_default;
use crate::refusal::Refusal;
use crate::verb::{Effect, Verb};
use crate::wait::{capped_wait, millis};
use crate::worker_link::WorkerLink;

/// A child's `Spawn` is passed as one command-line argument, which the kernel limits to 128 KiB.
const MAX_SPAWN_JSON_BYTES: usize = 100 << 10;
/// How long a call waits when the run is at its limit on children. It is short because the model may have to end a
/// child itself.
const CHILD_SLOT_TIMEOUT: Duration = Duration::from_secs(10);
/// Like [`CHILD_SLOT_TIMEOUT`], for a pipeline step. It is long because the step can only wait for the children that
/// the pipeline has already started.
const STEP_CHILD_SLOT_TIMEOUT: Duration = Duration::from_mins(10);
/// The delay between attempts to start a job.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// The time reserved for the child's caller to report why it failed, before the call itself times out.
const LAUNCH_ERROR_MARGIN: Duration = Duration::from_secs(1);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SpawnAgent {
    argv: Vec<String>,
    role: Option<String>,
    manifest: Option<Object>,
    #[serde(default)]
    workspace: String,
    #[serde(default)]
    scope: BTreeMap<String, String>,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Child {
    run_id: String,
    job_id: String,
}

impl SpawnAgent {
    /// Builds the `agsh run` command that acts as the child's caller. It runs as an ordinary job, so the child's output
    /// is buffered like any job's, and the child ends with this run even while the services are down.
    fn command(&self, call: &Call, wait_for_room: Duration) -> Result<Vec<String>, String> {
        if self.argv.is_empty() || (self.role.is_none() && self.manifest.is_none()) {
            return Err("give argv, and a role or a manifest; a child is granted nothing by default".into());
        }
        let manifest = match &self.manifest {
            Some(manifest) => Some(Source::from_json(manifest).map_err(|error| error.to_string())?.into_parts()),
            None => None,
        };
        let workspace = if self.workspace.is_empty() {
            call.record.sealed.workspace.clone()
        } else {
            call.absolute(&self.workspace).into()
        };
        let spawn = Spawn {
            manifest,
            roles: self.role.iter().cloned().collect(),
            workspace,
            scope: self.scope.clone(),
            call_id: call.id,
            wait_for_room: Some(wait_for_room),
            ..Spawn::default()
        };
        let spawn_json = serde_json::to_string(&spawn).map_err(|error| error.to_string())?;
        if spawn_json.len() > MAX_SPAWN_JSON_BYTES {
            return Err(format!("a child's manifest and scope may have {MAX_SPAWN_JSON_BYTES} bytes; use a role"));
        }
        let agsh = call.record.sealed.program().map(text::from_os).ok_or("the run has no agsh to start")?;
        Ok([agsh, "run".into(), "--order".into(), spawn_json, "--".into()]
            .into_iter()
            .chain(self.argv.clone())
            .collect())
    }

    /// Starts the child's caller as a job, and returns the job's id.
    async fn start_caller(&self, call: &Call) -> Result<String, Failure> {
        let slot_timeout = if call.is_step { STEP_CHILD_SLOT_TIMEOUT } else { CHILD_SLOT_TIMEOUT };
        let deadline = Instant::now() + slot_timeout.min(call.time_left().saturating_sub(LAUNCH_ERROR_MARGIN));
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            let argv = self.command(call, left).map_err(Failure::Error)?;
            match call.run_job::<JobState>(&Job::Start(program(call, argv, "/", BTreeMap::new())?)).await {
                Ok(job) => return Ok(job.value.job_id),
                Err(Failure::Error(why)) if why == job::Failure::too_many_jobs().message && left > RETRY_INTERVAL => {
                    call.report_progress(|| format!("waiting: {why}"));
                    tokio::time::sleep(RETRY_INTERVAL).await;
                }
                Err(failure) => return Err(failure),
            }
        }
    }
}

/// Kills a child's caller if the call ends before the child has started, so that no child starts whose id the agent
/// never receives.
struct KillOnDrop {
    worker: Arc<WorkerLink>,
    job_id: Option<String>,
}

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let Some(job_id) = self.job_id.take() else { return };
        let worker = Arc::clone(&self.worker);
        let kill = async move { worker.ask::<serde::de::IgnoredAny>(&Job::Kill { job_id, grace_millis: 0 }).await };
        // There is no runtime while the broker is exiting.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async { tokio::time::timeout(CHILD_SLOT_TIMEOUT, kill).await });
        }
    }
}

async fn read_output(call: &Call, job_id: &str, offset: usize, timeout: Duration) -> Result<JobOutput, Failure> {
    let max_bytes = page_bytes(call);
    let follow = FollowRequest {
        job_id: job_id.into(),
        offset,
        max_bytes,
        wait_millis: millis(timeout),
        until: None,
        progress: false,
    };
    Ok(call.run_job(&Job::Follow(follow)).await?.value)
}

impl Verb for SpawnAgent {
    const NAME: &str = "spawn_agent";
    const DESCRIPTION: &str = "Start a command as a child run, under a role or manifest inside this run's.";
    const EFFECT: Effect = Effect::Anything;
    const LOGGED: &[&str] = &["job_id", "role", "scope"];
    const RESTORES: Option<SessionChange> = Some(|_, result| (format!("child {}", result["run_id"]), true));
    type Output = Child;

    fn target(&self, _: &Context) -> String {
        self.argv.first().cloned().unwrap_or_default()
    }

    fn timeout(&self) -> Option<Duration> {
        Some(Call::timeout_for_wait(STEP_CHILD_SLOT_TIMEOUT))
    }

    fn describe_change(&self, _: &Context) -> Option<ChangeLabel> {
        Some(ChangeLabel::of_command(&self.argv))
    }

    async fn call(self, call: &Call) -> Result<Child, Failure> {
        let target = self.target(call);
        let job_id = self.start_caller(call).await?;
        let mut caller = KillOnDrop { worker: Arc::clone(&call.services.worker), job_id: Some(job_id.clone()) };
        let started = call.services.authority.wait_for_child(ParentRun {
            run: call.record.id,
            call_id: call.id,
            is_engine: false,
        });
        let child = tokio::select! {
            biased;
            child = started => child.ok_or_else(|| Failure::Error("the run has ended".into()))?,
            ended = read_output(call, &job_id, 0, call.time_left()) => {
                let why = text::clip(ended?.output.trim().trim_start_matches("agsh: "));
                return Err(Refusal::exceeds_parent("spawn", &text::clip(&target), &why).into());
            }
        };
        caller.job_id = None;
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
        if let Some(child) = result["run_id"].as_str().and_then(RunId::parse)
            && let Some(job_id) = result["job_id"].as_str()
        {
            context.services.children.add(child, job_id.into());
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct WaitAgent {
    run_id: String,
    #[serde(default)]
    offset: usize,
    wait_seconds: Option<u32>,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct ChildStatus {
    running: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    exit_code: Option<i32>,
    output: String,
    next_offset: usize,
    #[serde(skip_serializing_if = "is_default")]
    more: bool,
    #[serde(skip_serializing_if = "is_default")]
    lost: usize,
    /// The child's pending requests, each with its id, reason and rights.
    requests: Vec<Value>,
    denials: Vec<Value>,
}

impl WaitAgent {
    fn wait(&self) -> Duration {
        capped_wait(self.wait_seconds.unwrap_or(60).into())
    }
}

impl Verb for WaitAgent {
    const NAME: &str = "wait_agent";
    const DESCRIPTION: &str = "Wait until a child ends or asks for rights, and give its output.";
    const EFFECT: Effect = Effect::Reads;
    const ITEM: &str = "run_id";
    const ALLOWED_AT_LIMIT: bool = true;
    type Output = ChildStatus;

    fn target(&self, _: &Context) -> String {
        self.run_id.clone()
    }

    fn timeout(&self) -> Option<Duration> {
        Some(Call::timeout_for_wait(self.wait()))
    }

    async fn call(self, call: &Call) -> Result<ChildStatus, Failure> {
        let known = call.services.children.find(&self.run_id);
        let (child, job_id) = known.ok_or_else(|| Failure::Error("this run has spawned no such child".into()))?;
        let mut requests = call.services.authority.requests(child);
        let is_pending = |request: &CapabilityRequest| request.status == "pending";
        let has_pending_request =
            async { requests.as_mut()?.wait_for(|all| all.iter().any(is_pending)).await.ok().map(drop) };
        let JobOutput { state, output, next_offset, more, lost } = tokio::select! {
            output = read_output(call, &job_id, self.offset, call.wait_budget(self.wait())) => output?,
            Some(()) = has_pending_request => read_output(call, &job_id, self.offset, Duration::ZERO).await?,
        };
        let pending = requests.map(|all| all.borrow().clone()).into_iter().flatten().filter(is_pending);
        let requests = pending
            .map(|request| json!({ "id": request.id, "reason": request.reason, "rights": request.rights }))
            .collect();
        let denials = call.services.authority.denials(child).await.into_iter().map(|denial| json!(denial)).collect();
        Ok(ChildStatus {
            running: state.running,
            exit_code: state.exit_code,
            output,
            next_offset,
            more,
            lost,
            requests,
            denials,
        })
    }
}
