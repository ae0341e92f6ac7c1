//! Verbs that start and control background programs.

use std::collections::BTreeMap;
use std::time::Duration;

use agsh_jobs::details::{FollowRequest, JobOutput, JobState, Program};
use agsh_jobs::job::Job;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::answer::Hint;
use crate::context::{Call, ChangeLabel, Context, Entry};
use crate::failure::Failure;
use crate::json::is_default;
use crate::observation::JobOrigin;
use crate::restrictions::Restrictions;
use crate::variables;
use crate::verb::{Effect, Verb, entry};
use crate::wait::{MAX_WAIT_SECONDS, millis};

/// The limit on `until`, which is searched for in every chunk of output.
const MAX_UNTIL_BYTES: usize = 1024;
/// How long `write_job` waits for the job to read its input.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// The delay between SIGTERM and SIGKILL.
const KILL_GRACE: Duration = Duration::from_secs(2);

pub(crate) fn entries() -> Vec<Entry> {
    vec![entry::<StartJob>(), entry::<GetJob>(), entry::<ListJobs>(), entry::<WriteJob>(), entry::<KillProcess>()]
}

/// Returns how much output to request, so that the result usually fits without truncation. A pipeline step gets all the
/// output that the job has buffered.
pub(crate) fn page_bytes(call: &Call) -> usize {
    if call.is_step { usize::MAX } else { call.result_limit.bytes() * 2 / 3 }
}

pub(crate) fn get_job_hint(job_id: &str, offset: usize, why: &'static str) -> Hint {
    Hint { tool: GetJob::NAME, args: json!({ "job_id": job_id, "offset": offset, "wait_seconds": 30 }), why }
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Status {
    job_id: String,
    /// Whether any process of the job is still running, which need not be the first one.
    running: bool,
    /// The exit code of the job's first process.
    #[serde(skip_serializing_if = "Option::is_none")]
    exit_code: Option<i32>,
}

impl From<&JobState> for Status {
    fn from(state: &JobState) -> Self {
        Self { job_id: state.job_id.clone(), running: state.running, exit_code: state.exit_code }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct StartJob {
    argv: Vec<String>,
    #[serde(default)]
    cwd: String,
    #[serde(default)]
    env: BTreeMap<String, String>,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Started {
    job_id: String,
    pid: u32,
}

impl Verb for StartJob {
    const NAME: &str = "start_job";
    const DESCRIPTION: &str = "Start a program in the background.";
    const EFFECT: Effect = Effect::Anything;
    const LOGGED: &[&str] = &["job_id"];
    type Output = Started;

    fn target(&self, _: &Context) -> String {
        self.argv.first().cloned().unwrap_or_default()
    }

    fn describe_change(&self, _: &Context) -> Option<ChangeLabel> {
        Some(ChangeLabel::of_command(&self.argv))
    }

    async fn call(self, call: &Call) -> Result<Started, Failure> {
        let job = Job::start(program(call, self.argv, &self.cwd, self.env)?);
        let JobState { job_id, pid, .. } = call.run_job(&job).await?.value;
        Ok(Started { job_id, pid })
    }

    fn suggest(started: &Started, _: &str) -> Vec<Hint> {
        vec![get_job_hint(&started.job_id, 0, "wait for it")]
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct GetJob {
    job_id: String,
    #[serde(default)]
    offset: usize,
    #[serde(default)]
    wait_seconds: u32,
    until: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct JobReport {
    #[serde(flatten)]
    status: Status,
    output: String,
    next_offset: usize,
    /// Whether more output is already available.
    #[serde(skip_serializing_if = "is_default")]
    more: bool,
    /// The number of bytes after the offset that have been dropped from the job's buffer.
    #[serde(skip_serializing_if = "is_default")]
    lost: usize,
    #[serde(flatten)]
    restrictions: Restrictions,
}

impl Verb for GetJob {
    const NAME: &str = "get_job";
    const DESCRIPTION: &str =
        "Give a job's output from a byte offset. Waits up to wait_seconds for its end, or for the text `until`.";
    const EFFECT: Effect = Effect::Reads;
    const LOGGED: &[&str] = &["job_id", "limits_hit"];
    const ITEM: &str = "job_id";
    const ALLOWED_AT_LIMIT: bool = true;
    const HANDLES_DEADLINE: bool = true;
    type Output = JobReport;

    fn target(&self, _: &Context) -> String {
        self.job_id.clone()
    }

    fn timeout(&self) -> Option<Duration> {
        Some(Call::timeout_for_wait(Duration::from_secs(self.wait_seconds.into())))
    }

    async fn call(self, call: &Call) -> Result<JobReport, Failure> {
        let Self { job_id, offset, wait_seconds, until } = self;
        if wait_seconds > MAX_WAIT_SECONDS {
            return Err(Failure::Error(format!("wait_seconds may be {MAX_WAIT_SECONDS} at most")));
        }
        if until.as_ref().is_some_and(|until| until.len() > MAX_UNTIL_BYTES) {
            return Err(Failure::Error(format!("`until` is over the limit of {MAX_UNTIL_BYTES} bytes")));
        }
        let wait_millis = millis(call.wait_budget(Duration::from_secs(wait_seconds.into())));
        let max_bytes = page_bytes(call);
        let follow =
            FollowRequest { job_id, offset, max_bytes, wait_millis, until, progress: call.progress.0.is_some() };
        let JobOutput { state, output, next_offset, more, lost } = call.run_job(&Job::Follow(follow)).await?.value;
        let status = Status::from(&state);
        let job_origin = JobOrigin { origin: state.origin, since: state.since };
        let restrictions = Restrictions::gather(call, job_origin, state.exit_code, state.limit_hit).await;
        Ok(JobReport { status, output, next_offset, more, lost, restrictions })
    }

    fn suggest(report: &JobReport, _: &str) -> Vec<Hint> {
        if !report.more && !report.status.running {
            return Vec::new();
        }
        let mut next = get_job_hint(&report.status.job_id, report.next_offset, "its further output");
        if report.more {
            next.args["wait_seconds"] = 0.into();
        }
        vec![next]
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ListJobs {}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Jobs {
    jobs: Vec<Listed>,
}

#[derive(Serialize, JsonSchema)]
struct Listed {
    #[serde(flatten)]
    status: Status,
    command: String,
}

impl Verb for ListJobs {
    const NAME: &str = "list_jobs";
    const DESCRIPTION: &str = "List the run's jobs.";
    const EFFECT: Effect = Effect::Reads;
    const LIST: Option<&str> = Some("jobs");
    const ALLOWED_AT_LIMIT: bool = true;
    type Output = Jobs;

    async fn call(self, call: &Call) -> Result<Jobs, Failure> {
        let states: Vec<JobState> = call.run_job(&Job::List).await?.value;
        Ok(Jobs {
            jobs: states.into_iter().map(|job| Listed { status: Status::from(&job), command: job.command }).collect(),
        })
    }

    fn suggest(Jobs { jobs }: &Jobs, handle: &str) -> Vec<Hint> {
        if jobs.is_empty() {
            return Vec::new();
        }
        vec![Hint { tool: GetJob::NAME, args: json!({ "job_id": handle }), why: "the output of each" }]
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct WriteJob {
    job_id: String,
    #[serde(default)]
    input: String,
    #[serde(default)]
    close: bool,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct InputWritten {
    written: usize,
}

impl Verb for WriteJob {
    const NAME: &str = "write_job";
    const DESCRIPTION: &str = "Write to a job's stdin, adding no newline, and perhaps close it.";
    const EFFECT: Effect = Effect::Anything;
    const LOGGED: &[&str] = &["job_id"];
    const ITEM: &str = "job_id";
    type Output = InputWritten;

    fn target(&self, _: &Context) -> String {
        self.job_id.clone()
    }

    async fn call(self, call: &Call) -> Result<InputWritten, Failure> {
        let len = self.input.len();
        let Self { job_id, input, close } = self;
        let job = Job::Feed { job_id, input, close, wait_millis: millis(call.wait_budget(WRITE_TIMEOUT)) };
        match call.run_job(&job).await?.value {
            written if written == len => Ok(InputWritten { written }),
            written => Err(Failure::Error(format!(
                "the job is not reading: it took only the first {written} of {len} bytes, and its input is still open"
            ))),
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct KillProcess {
    job_id: String,
}

impl Verb for KillProcess {
    const NAME: &str = "kill_process";
    const DESCRIPTION: &str = "End a job and every process that it started.";
    const EFFECT: Effect = Effect::Overwrites;
    const LOGGED: &[&str] = &["job_id"];
    const ITEM: &str = "job_id";
    const ALLOWED_AT_LIMIT: bool = true;
    type Output = Status;

    fn target(&self, _: &Context) -> String {
        self.job_id.clone()
    }

    async fn call(self, call: &Call) -> Result<Status, Failure> {
        let job = Job::Kill { job_id: self.job_id, grace_millis: millis(call.wait_budget(KILL_GRACE)) };
        Ok(Status::from(&call.run_job::<JobState>(&job).await?.value))
    }
}

pub(crate) fn program(
    call: &Call,
    argv: Vec<String>,
    cwd: &str,
    env: BTreeMap<String, String>,
) -> Result<Program, Failure> {
    if argv.is_empty() {
        return Err(Failure::Error("argv is empty; give the program, and then its arguments".into()));
    }
    variables::check_all(&env)?;
    Ok(Program { argv, cwd: call.absolute(cwd), env, call_id: call.id })
}
