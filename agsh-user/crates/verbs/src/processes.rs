//! The `exec_command` verb, which runs a program and waits for it.

use std::collections::BTreeMap;
use std::time::Duration;

use agsh_jobs::details::{Exec, ExecResult};
use agsh_jobs::job::Job;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::answer::Hint;
use crate::context::{Call, ChangeLabel, Context, Entry};
use crate::failure::Failure;
use crate::jobs::{self, program};
use crate::json::is_default;
use crate::restrictions::Restrictions;
use crate::verb::{Effect, Verb, entry};
use crate::wait::{check_timeout, millis};

/// The limit for stdout and for stderr, separately.
const MAX_OUTPUT_BYTES: usize = 1 << 20;

pub(crate) fn entries() -> Vec<Entry> {
    vec![entry::<ExecCommand>()]
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ExecCommand {
    argv: Vec<String>,
    #[serde(default)]
    cwd: String,
    #[serde(default)]
    env: BTreeMap<String, String>,
    #[serde(default)]
    stdin: String,
    timeout_seconds: Option<u32>,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Completion {
    /// The exit code, or 128 plus the signal number if a signal killed the command.
    exit_code: i32,
    stdout: String,
    stderr: String,
    /// Whether the middle of stdout or stderr was dropped.
    #[serde(skip_serializing_if = "is_default")]
    truncated: bool,
    #[serde(skip_serializing_if = "is_default")]
    timed_out: bool,
    /// The job that holds any processes that the command left running.
    #[serde(skip_serializing_if = "Option::is_none")]
    job_id: Option<String>,
    #[serde(flatten)]
    restrictions: Restrictions,
}

impl Verb for ExecCommand {
    const NAME: &str = "exec_command";
    const DESCRIPTION: &str =
        "Run a program, with no shell, and wait for it (120 s by default). If it fails, read `denials` first.";
    const EFFECT: Effect = Effect::Anything;
    const LOGGED: &[&str] = &["job_id", "limits_hit"];
    const HANDLES_DEADLINE: bool = true;
    type Output = Completion;

    fn target(&self, _: &Context) -> String {
        self.argv.first().cloned().unwrap_or_default()
    }

    fn timeout(&self) -> Option<Duration> {
        self.timeout_seconds.map(|seconds| Duration::from_secs(seconds.into()))
    }

    fn describe_change(&self, _: &Context) -> Option<ChangeLabel> {
        Some(ChangeLabel::of_command(&self.argv))
    }

    async fn call(self, call: &Call) -> Result<Completion, Failure> {
        let Self { argv, cwd, env, stdin, timeout_seconds } = self;
        check_timeout(timeout_seconds).map_err(Failure::Error)?;
        let job = Job::exec(Exec {
            program: program(call, argv, &cwd, env)?,
            stdin,
            timeout_millis: millis(call.time_left()),
            max_output_bytes: MAX_OUTPUT_BYTES,
            progress: call.progress.0.is_some(),
        });
        let outcome = call.run_job(&job).await?;
        let ExecResult { exit_code, stdout, stderr, truncated, timed_out, limit_hit, job_id } = outcome.value;
        if job_id.is_some() {
            call.note_background_job(outcome.job_origin);
        }
        let out_of_time = match call.evaluator().sealed().limits.call_timeout_secs {
            Some(quota) if timed_out && timeout_seconds.is_none_or(|own| u64::from(own) >= quota) => {
                Some(format!("the call hit limits.call_timeout ({quota} s); start_job is not bound by it"))
            }
            _ => None,
        };
        let restrictions =
            Restrictions::gather(call, outcome.job_origin, Some(exit_code), limit_hit.or(out_of_time)).await;
        Ok(Completion { exit_code, stdout, stderr, truncated, timed_out, job_id, restrictions })
    }

    fn suggest(done: &Completion, _: &str) -> Vec<Hint> {
        done.job_id.iter().map(|job_id| jobs::get_job_hint(job_id, 0, "what it left running")).collect()
    }
}
