//! The details of the worker's jobs on files, programs and sockets, and their results.

use std::net::SocketAddr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::binary::Binary;

const TEMPORARY_PREFIX: &str = ".agsh-";

/// The name that a new file has for a moment, before it replaces another.
pub fn temporary_name(number: u64) -> String {
    format!("{TEMPORARY_PREFIX}{number:016x}")
}

pub fn is_temporary_name(name: &[u8]) -> bool {
    let digits = name.strip_prefix(TEMPORARY_PREFIX.as_bytes());
    digits.is_some_and(|digits| digits.len() == 16 && digits.iter().all(u8::is_ascii_hexdigit))
}

#[derive(Serialize, Deserialize)]
pub struct Part {
    pub offset: u64,
    /// Counts from 1 at the offset, or from -1 at the end. 0 is the same as 1.
    pub line: i64,
    pub lines: Option<usize>,
    pub max_bytes: u64,
    pub base64: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct FileRead {
    pub content: String,
    /// Set unless the content is the file's own text.
    pub binary: Option<Binary>,
    pub size: u64,
    pub truncated: bool,
    pub next_offset: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct FileWritten {
    pub created: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Listing {
    pub entries: Vec<(String, Kind)>,
    pub truncated: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    File,
    Directory,
    Symlink,
    Other,
}

#[derive(Serialize, Deserialize)]
pub struct FileFacts {
    pub kind: Kind,
    pub size: u64,
    pub mode: u32,
    pub modified_unix_seconds: i64,
    pub created_unix_seconds: Option<i64>,
    pub link: Option<String>,
    pub content: Option<Binary>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Edit {
    pub old: String,
    pub new: String,
    #[serde(default)]
    pub all: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Edited {
    pub diff: String,
    pub replacements: usize,
}

/// Which part of a tree to look at.
#[derive(Serialize, Deserialize)]
pub struct Scope {
    pub path: String,
    pub glob: Option<String>,
    pub exclude: Vec<String>,
    pub depth: Option<usize>,
    /// Also what git ignores.
    pub ignored: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Search {
    pub scope: Scope,
    pub pattern: String,
    pub literal: bool,
    pub ignore_case: bool,
    pub context: usize,
    /// Only the first match in each file.
    pub files_only: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Found<T> {
    pub items: Vec<T>,
    pub truncated: bool,
    /// Files and directories that could not be read.
    pub skipped: u64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct FoundFile {
    pub name: String,
    pub path: String,
    pub kind: Kind,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<u64>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct FoundLine {
    pub path: String,
    pub line: u64,
    pub text: String,
    /// It is near a match, and none itself.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub context: bool,
}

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

#[derive(Serialize, Deserialize)]
pub enum Destination {
    /// The first address that answers is taken.
    Tcp(Vec<SocketAddr>),
    Udp(Vec<SocketAddr>),
    Path(String),
    Abstract(String),
}

/// Data is in base64.
#[derive(Serialize, Deserialize)]
pub enum SocketJob {
    /// Gives the socket's number and its peer.
    Open(Destination),
    /// Connects, and hands the socket to the broker with the answer.
    Lend(Vec<SocketAddr>),
    RealPath(String),
    Send {
        socket: u64,
        data: String,
        end: bool,
    },
    /// Gives `None` if the peer has closed its side.
    Receive {
        socket: u64,
        max_bytes: usize,
        wait_millis: u64,
    },
    Close {
        socket: u64,
    },
}
