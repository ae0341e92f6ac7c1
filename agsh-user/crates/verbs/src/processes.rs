//! `exec_command`, and what the verbs on jobs share with it.

use agsh_api::verb_spec::Object;
use std::time::Duration;

use agsh_jobs::details::{Exec, Finished, Program};
use agsh_jobs::job::Job;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::call::Call;
use crate::context::{Context, JobOrigin, Observation};
use crate::failure::Failure;
use crate::jobs;
use crate::json::is_default;
use crate::refusal::Refusal;
use crate::verb::{Effect, Entry, Hint, Verb, entry};
use crate::wait::{check_timeout, millis};

/// For each of stdout and stderr.
const MAX_OUTPUT_BYTES: usize = 1 << 20;
/// A model acts on the first few. All of them are in the log.
const MAX_DENIALS: usize = 20;

pub(crate) fn entries() -> Vec<Entry> {
    vec![entry::<ExecCommand>()]
}

pub(crate) fn program(context: &Context, argv: Vec<String>, cwd: &str) -> Result<Program, Failure> {
    if argv.is_empty() {
        return Err(Failure::Error("argv is empty; give the program, and then its arguments".into()));
    }
    Ok(Program { argv, cwd: context.absolute(cwd) })
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ExecCommand {
    argv: Vec<String>,
    #[serde(default)]
    cwd: String,
    #[serde(default)]
    stdin: String,
    timeout_seconds: Option<u32>,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Completion {
    /// 128 plus the number, for a signal.
    exit_code: i32,
    stdout: String,
    stderr: String,
    /// The middle of stdout or stderr is lost.
    #[serde(skip_serializing_if = "is_default")]
    truncated: bool,
    #[serde(skip_serializing_if = "is_default")]
    timed_out: bool,
    /// What the command left running.
    #[serde(skip_serializing_if = "Option::is_none")]
    job_id: Option<String>,
    #[serde(flatten)]
    obstacles: Obstacles,
}

impl Verb for ExecCommand {
    const NAME: &str = "exec_command";
    const DESCRIPTION: &str =
        "Run a program, with no shell, and wait for it (120 s by default). If it fails, read `denials` first.";
    const EFFECT: Effect = Effect::Anything;
    const LOGGED: &[&str] = &["job_id", "limits_hit"];
    const WINDS_UP: bool = true;
    type Output = Completion;

    fn target(&self, _: &Context) -> String {
        self.argv.first().cloned().unwrap_or_default()
    }

    fn timeout(&self) -> Option<Duration> {
        self.timeout_seconds.map(|seconds| Duration::from_secs(seconds.into()))
    }

    async fn call(self, call: &Call) -> Result<Completion, Failure> {
        let Self { argv, cwd, stdin, timeout_seconds } = self;
        check_timeout(timeout_seconds).map_err(Failure::Error)?;
        let job = Job::Exec(Exec {
            program: program(call, argv, &cwd)?,
            stdin,
            timeout_millis: millis(call.time_left()),
            max_output_bytes: MAX_OUTPUT_BYTES,
            progress: call.progress.0.is_some(),
        });
        let outcome = call.work(&job).await?;
        let Finished { exit_code, stdout, stderr, truncated, timed_out, limit_hit, job_id } = outcome.value;
        let quota = call.evaluator().sealed().limits.call_timeout_secs;
        let quota = quota.filter(|&quota| timed_out && timeout_seconds.is_none_or(|own| u64::from(own) >= quota));
        let out_of_time =
            quota.map(|quota| format!("the call hit limits.call_timeout ({quota} s); start_job is not bound by it"));
        let obstacles = Obstacles::gather(call, outcome.trail, Some(exit_code), limit_hit.or(out_of_time)).await;
        Ok(Completion { exit_code, stdout, stderr, truncated, timed_out, job_id, obstacles })
    }

    fn suggest(done: &Completion, _: &str) -> Vec<Hint> {
        done.job_id.iter().map(|job_id| jobs::follow(job_id, 0, "what it left running")).collect()
    }
}

/// What stood in a command's way.
#[derive(Default, Serialize, JsonSchema)]
pub(crate) struct Obstacles {
    /// The shape of each is that of any refusal, and too long to repeat in the schemas.
    #[schemars(with = "Vec<Object>")]
    denials: Vec<Refusal>,
    #[serde(skip_serializing_if = "is_default")]
    more_denials: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    limits_hit: Vec<String>,
    /// Replies that were changed or withheld, since they had a secret.
    #[serde(skip_serializing_if = "is_default")]
    scrubbed: Vec<String>,
}

impl Obstacles {
    pub(crate) async fn gather(
        context: &Context,
        trail: JobOrigin,
        exit_code: Option<i32>,
        limit_hit: Option<String>,
    ) -> Self {
        let mut obstacles = Self { limits_hit: limit_hit.into_iter().collect(), ..Self::default() };
        for observation in context.observed(trail).await {
            match observation {
                Observation::Denied { recoverable: true, .. } if exit_code.unwrap_or(0) == 0 => {}
                Observation::Denied { refusal, .. } => obstacles.add(refusal.advised(context)),
                Observation::DenialsLost(count) => obstacles.more_denials += count,
                Observation::LimitHit(message) if obstacles.limits_hit.contains(&message) => {}
                Observation::LimitHit(message) => obstacles.limits_hit.push(message),
                Observation::Scrubbed(notice) => {
                    if obstacles.scrubbed.len() < MAX_DENIALS && !obstacles.scrubbed.contains(&notice) {
                        obstacles.scrubbed.push(notice);
                    }
                }
            }
        }
        obstacles
    }

    fn add(&mut self, refusal: Refusal) {
        if self.denials.iter().any(|seen| (&seen.operation, &seen.target) == (&refusal.operation, &refusal.target)) {
            return;
        }
        if self.denials.len() < MAX_DENIALS {
            self.denials.push(refusal);
        } else {
            self.more_denials += 1;
        }
    }
}
