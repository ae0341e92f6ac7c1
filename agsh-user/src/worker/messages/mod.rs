//! What a worker exchanges with the run's caller and with the broker. A worker outlives upgrades of the
//! services, so these messages may gain variants and optional fields, and must not otherwise change.

#[cfg(test)]
mod fuzz;
mod orders;

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

pub use self::orders::*;
use crate::policy::Limits;

/// The threads that a worker always has. A limit on processes does not count them.
pub const WORKER_THREADS: u64 = 2;

/// Each job has a thread, a keeper and its output, which all count against the run's limits.
pub const MAX_RUNNING_JOBS: usize = 32;

/// The exit status for a failure of agsh itself, for a program that may not be run, and for one not found.
pub const EXIT_FAILED: u8 = 125;
pub const EXIT_NOT_ALLOWED: u8 = 126;
pub const EXIT_NOT_FOUND: u8 = 127;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    Memory,
    Processes,
    Cpus,
    WallTime,
    /// The memory of the host, or its share for all runs together.
    HostMemory,
    /// The size of a private directory, or its number of files.
    PrivateDirectory,
}

/// What the host gave a run where its manifest sets no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DefaultLimits {
    pub memory: Option<u64>,
    pub processes: Option<u64>,
}

impl Limit {
    /// Its name in the log, which is its key in a manifest's `[limits]` if it has one.
    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Processes => "processes",
            Self::Cpus => "cpus",
            Self::WallTime => "wall_time",
            Self::HostMemory => "host_memory",
            Self::PrivateDirectory => "private_directory",
        }
    }

    /// As [`Self::explain`], for a limit that may be one of the `defaults`.
    pub fn explain_with(self, limits: &Limits, defaults: DefaultLimits) -> String {
        let is_default = match self {
            Self::Memory => defaults.memory.is_some(),
            Self::Processes => defaults.processes.is_some(),
            _ => false,
        };
        if !is_default {
            return self.explain(limits);
        }
        let held = Limits { memory: defaults.memory, processes: defaults.processes, ..Limits::default() };
        format!(
            "{}. That is this host's default; to change it, set limits.{} in the manifest",
            self.explain(&held),
            self.name()
        )
    }

    /// What it means that a run with these `limits` hit this one.
    pub fn explain(self, limits: &Limits) -> String {
        let (value, effect) = match self {
            Self::Memory => (limits.memory.map(|bytes| format!("{} MiB", bytes >> 20)), "a process was killed"),
            Self::Processes => {
                (limits.processes.map(|count| count.to_string()), "a process or thread could not be started")
            }
            Self::Cpus => {
                (limits.millicpus.map(|millis| format!("{}.{:03}", millis / 1000, millis % 1000)), "it was slowed down")
            }
            Self::WallTime => (limits.wall_time_secs.map(|secs| format!("{secs} s")), "it was ended"),
            Self::HostMemory => {
                return "the host, or its share for all runs together, ran out of memory, so a process was killed"
                    .into();
            }
            Self::PrivateDirectory => {
                return "the run filled a private directory, such as /tmp, so writes there fail. Keep large files in \
                        the workspace, or raise limits.memory, which is also the size of each such directory"
                    .into();
            }
        };
        format!("the run hit limits.{} ({}), so {effect}", self.name(), value.unwrap_or_default())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Exited,
    Killed,
    ClientGone,
    WallTime,
    Failed,
    Unknown,
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Exited => "exited",
            Self::Killed => "killed",
            Self::ClientGone => "client_gone",
            Self::WallTime => "wall_time",
            Self::Failed => "failed",
            Self::Unknown => "unknown",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ending {
    pub reason: Reason,
    pub exit_code: Option<i32>,
}

impl Ending {
    /// The start was broken off before the worker had a command.
    pub const NEVER_BEGUN: Self = Self { reason: Reason::Failed, exit_code: None };

    pub fn has_never_begun(self) -> bool {
        self == Self::NEVER_BEGUN
    }
}

#[derive(Serialize, Deserialize)]
pub enum FromCaller {
    /// Comes with the command's three standard descriptors, if there is a command.
    Start(Start),
    /// For the command's process group.
    Signal(i32),
    /// Ends the run.
    Kill,
}

#[derive(Serialize, Deserialize)]
pub struct Start {
    /// Empty for a run that only serves verbs.
    pub argv: Vec<OsString>,
    /// The environment of every program of the run.
    pub env: Vec<(OsString, OsString)>,
    /// Which of the standard descriptors the run's own terminal stands in for.
    pub on_terminal: [bool; 3],
    pub umask: u32,
    pub open_files: u64,
}

#[derive(Serialize, Deserialize)]
pub enum ToCaller {
    /// The first message. Comes with the line for unfinished writes, and then the master of the run's terminal, if it has one.
    Ready,
    Stopped,
    NotStarted(String),
    Ended(Ending),
}

/// Work for a verb. Paths are absolute, and spelled as by [`crate::text::from_path`].
#[derive(Serialize, Deserialize)]
pub enum Job {
    ReadFile {
        path: String,
        part: Part,
    },
    WriteFile {
        path: String,
        content: String,
        /// The run may now write both the file and a temporary name beside it.
        #[serde(default)]
        may_stage: bool,
    },
    ListDir {
        path: String,
        max_entries: usize,
    },
    /// Finds the real path of a directory that the run may read.
    OpenDir {
        path: String,
    },
    FileFacts {
        path: String,
    },
    EditFile {
        path: String,
        edits: Vec<Edit>,
        dry_run: bool,
        #[serde(default)]
        may_stage: bool,
    },
    MakeDir {
        path: String,
    },
    Move {
        from: String,
        to: String,
        overwrite: bool,
    },
    Remove {
        path: String,
        recursive: bool,
    },
    Find(Scope),
    Search(Search),
    /// `None` removes the variable.
    SetEnv {
        name: String,
        value: Option<String>,
    },
    Exec(Exec),
    Socket(SocketJob),
    /// These five are about background jobs.
    Start(Program),
    Follow(Follow),
    List,
    Feed {
        job_id: String,
        input: String,
        close: bool,
        wait_millis: u64,
    },
    Kill {
        job_id: String,
        grace_millis: u64,
    },
}

/// What a worker sends for a job. `Done` comes last.
#[derive(Serialize, Deserialize)]
pub enum Reply<T> {
    Progress(String),
    /// The worker has no thread for this connection, and will hang up.
    Closing,
    Done(Done<T>),
}

#[derive(Serialize, Deserialize)]
pub struct Done<T> {
    /// What the kernel's events for this job have as their origin.
    pub origin: u32,
    pub result: Result<T, Failure>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    /// What could not be done, to what, and why.
    pub message: String,
    /// If permission was refused: the real path, and the rights that were needed there.
    pub refused: Option<(String, u8)>,
    /// If something was not found: the path up to the first name that does not exist.
    pub missing: Option<String>,
}

impl Failure {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), refused: None, missing: None }
    }

    pub fn too_many_jobs() -> Self {
        Self::new(format!("a run may have {MAX_RUNNING_JOBS} jobs at once; end one with kill_process"))
    }
}
