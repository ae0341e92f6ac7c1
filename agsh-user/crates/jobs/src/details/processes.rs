//! Arguments and results of the jobs that run commands, in the foreground or the background.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Program {
    pub argv: Vec<String>,
    pub cwd: String,
}

#[derive(Serialize, Deserialize)]
pub struct Exec {
    pub program: Program,
    pub stdin: String,
    pub timeout_millis: u64,
    /// For each of stdout and stderr.
    pub max_output_bytes: usize,
    pub progress: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Finished {
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
    pub truncated: bool,
    pub timed_out: bool,
    pub limit_hit: Option<String>,
    /// The job that what it left running has become.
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
    /// The origin of the kernel's events for it, and its start on their clock.
    pub origin: u32,
    pub since: Duration,
}

#[derive(Serialize, Deserialize)]
pub struct Follow {
    pub job_id: String,
    pub offset: usize,
    pub max_bytes: usize,
    pub wait_millis: u64,
    pub until: Option<String>,
    pub progress: bool,
}

#[derive(Serialize, Deserialize)]
pub struct JobOutput {
    pub state: JobState,
    pub output: String,
    pub next_offset: usize,
    pub more: bool,
    pub lost: usize,
}
