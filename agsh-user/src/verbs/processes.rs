//! Verbs that run programs.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Call, Context, Effect, Entry, Failure, Observation, Refusal, Verb, entry};
use crate::worker::messages::{Exec, Finished, Job};

const DEFAULT_TIMEOUT_SECONDS: u32 = 120;
const MAX_TIMEOUT_SECONDS: u32 = 3600;
/// For each of stdout and stderr.
const MAX_OUTPUT_BYTES: usize = 128 << 10;
/// A model acts on the first few. All of them are in the log.
const MAX_DENIALS: usize = 20;

pub fn entries() -> Vec<Entry> {
    vec![entry::<ExecCommand>()]
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExecCommand {
    /// The program and its arguments. No shell reads them.
    #[schemars(length(min = 1))]
    argv: Vec<String>,
    /// Defaults to the session's cwd.
    #[serde(default)]
    cwd: String,
    #[serde(default)]
    stdin: String,
    #[serde(default = "default_timeout")]
    #[schemars(range(min = 1, max = MAX_TIMEOUT_SECONDS))]
    timeout_seconds: u32,
}

fn default_timeout() -> u32 {
    DEFAULT_TIMEOUT_SECONDS
}

#[derive(Serialize, JsonSchema)]
pub struct Completion {
    /// 128 plus the number, for a signal.
    exit_code: i32,
    stdout: String,
    stderr: String,
    /// The middle of stdout or stderr was left out.
    truncated: bool,
    timed_out: bool,
    /// What the sandbox refused the command.
    denials: Vec<Refusal>,
    /// How many further denials are not listed.
    more_denials: u64,
    /// Limits of the run that were hit meanwhile.
    limits_hit: Vec<String>,
}

impl Verb for ExecCommand {
    const NAME: &str = "exec_command";
    const DESCRIPTION: &str =
        "Run a program in the sandbox and wait for it. If it fails, read `denials` before its own errors.";
    const EFFECT: Effect = Effect::Anything;
    const WINDS_UP: bool = true;
    type Output = Completion;

    fn timeout(&self) -> Option<Duration> {
        Some(Duration::from_secs(self.timeout_seconds.into()))
    }

    fn target(&self, _: &Context) -> String {
        self.argv.first().cloned().unwrap_or_default()
    }

    async fn call(self, context: &Call) -> Result<Completion, Failure> {
        let Self { argv, cwd, stdin, timeout_seconds } = self;
        if argv.is_empty() {
            return Err(Failure::Error("argv is empty; give the program, and then its arguments".into()));
        }
        if !(1..=MAX_TIMEOUT_SECONDS).contains(&timeout_seconds) {
            return Err(Failure::Error(format!("timeout_seconds must be from 1 to {MAX_TIMEOUT_SECONDS}")));
        }
        let timeout_millis = context.time_left().as_millis().try_into().unwrap_or(u64::MAX);
        let job = Job::Exec(Exec {
            argv,
            cwd: context.absolute(&cwd),
            stdin,
            timeout_millis,
            max_output_bytes: MAX_OUTPUT_BYTES,
        });
        let outcome = context.work(&job).await?;
        let Finished { exit_code, stdout, stderr, truncated, timed_out } = outcome.value;
        let (denials, limits_hit) = (Vec::new(), Vec::new());
        let mut exit =
            Completion { exit_code, stdout, stderr, truncated, timed_out, denials, more_denials: 0, limits_hit };
        for observation in context.observed(outcome.trail).await {
            exit.note(observation);
        }
        Ok(exit)
    }
}

impl Completion {
    fn note(&mut self, observation: Observation) {
        match observation {
            Observation::Denied { recoverable: true, .. } if self.exit_code == 0 => {}
            Observation::Denied { refusal, .. } => {
                if self
                    .denials
                    .iter()
                    .any(|seen| (&seen.operation, &seen.target) == (&refusal.operation, &refusal.target))
                {
                    return;
                }
                if self.denials.len() < MAX_DENIALS {
                    self.denials.push(refusal);
                } else {
                    self.more_denials += 1;
                }
            }
            Observation::DenialsLost(count) => self.more_denials += count,
            Observation::LimitHit(message) if self.limits_hit.contains(&message) => {}
            Observation::LimitHit(message) => self.limits_hit.push(message),
        }
    }
}
