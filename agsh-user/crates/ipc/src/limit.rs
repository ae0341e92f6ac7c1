//! The resource limits that a run can hit.

use agsh_policy::Limits;
use serde::{Deserialize, Serialize};

/// The number of threads that a worker always has. They are added to a run's limit on processes.
pub const WORKER_THREADS: u64 = 3;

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

/// The limits that the host applied to a run because its manifest sets none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DefaultLimits {
    pub memory: Option<u64>,
    pub processes: Option<u64>,
}

impl Limit {
    /// Returns the limit's name in the log. For a limit that a manifest can set, this is also its key in `[limits]`.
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

    /// Works like [`Self::explain`], and also says how to change the limit if it is one of the host's `defaults`.
    pub fn explain_with(self, limits: &Limits, defaults: DefaultLimits) -> String {
        let is_default = match self {
            Self::Memory => defaults.memory.is_some(),
            Self::Processes => defaults.processes.is_some(),
            _ => false,
        };
        if !is_default {
            return self.explain(limits);
        }
        let applied = Limits { memory: defaults.memory, processes: defaults.processes, ..Limits::default() };
        format!(
            "{}. That is this host's default; to change it, set limits.{} in the manifest",
            self.explain(&applied),
            self.name()
        )
    }

    /// Tells the user that a run with these `limits` hit this limit, and what the effect was.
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
