//! The resource limits that a run can hit.

use agsh_policy::Limits;
use serde::{Deserialize, Serialize};

/// The threads that a worker always has. A limit on processes does not count them.
pub const WORKER_THREADS: u64 = 2;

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
