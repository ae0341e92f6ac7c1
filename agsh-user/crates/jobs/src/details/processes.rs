//! Arguments and results of the jobs that run commands, in the foreground or the background.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Program {
    pub argv: Vec<String>,
    pub cwd: String,
    /// Variables for this program alone. They override the session's.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// The verb call that starts it.
    #[serde(default)]
    pub call_id: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Exec {
    pub program: Program,
    pub stdin: String,
    pub timeout_millis: u64,
    /// The limit for stdout, and separately for stderr.
    pub max_output_bytes: usize,
    /// Whether to send output as progress while the command runs.
    pub progress: bool,
}

#[derive(Serialize, Deserialize)]
pub struct ExecResult {
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
    pub truncated: bool,
    pub timed_out: bool,
    /// A message, if a limit made the worker kill the command or the processes that it left running.
    pub limit_hit: Option<String>,
    /// The id of the background job that holds the processes which the command left running, if there are any.
    pub job_id: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct JobState {
    pub job_id: String,
    pub command: String,
    pub pid: u32,
    pub running: bool,
    pub exit_code: Option<i32>,
    pub limit_hit: Option<String>,
    /// The origin in the kernel's events for this job.
    pub origin: u32,
    /// When the job started, as the time since boot, which is the clock of those events.
    pub since: Duration,
    /// The verb call that started it.
    #[serde(default)]
    pub call_id: u64,
}

/// A request for a background job's output from `offset` on.
#[derive(Serialize, Deserialize)]
pub struct FollowRequest {
    pub job_id: String,
    pub offset: usize,
    pub max_bytes: usize,
    pub wait_millis: u64,
    /// Text that ends the wait when the job writes it.
    pub until: Option<String>,
    pub progress: bool,
}

#[derive(Serialize, Deserialize)]
pub struct JobOutput {
    pub state: JobState,
    pub output: String,
    pub next_offset: usize,
    /// Whether the job has written more than fits in this page.
    pub more: bool,
    /// How many of the requested bytes the worker had already discarded.
    pub lost: usize,
}
