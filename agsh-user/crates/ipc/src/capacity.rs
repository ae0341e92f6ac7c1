//! Derives default resource limits from the host's capacity. They are not part of a manifest, so a manifest's hash is
//! the same on every machine.

use std::fs::read_to_string;

use agsh_base::error::{Context as _, Error, Result};
use agsh_policy::Limits;
use agsh_sys::peer;
use agsh_sys::usage::counter;
use serde::{Deserialize, Serialize};

/// A share of the host's capacity, in percent.
#[derive(Clone, Copy)]
struct Share {
    memory: u64,
    swap: u64,
    tasks: u64,
}

/// The default share of one run. It has room for a large build, which uses every processor and most of the memory.
const ONE_RUN: Share = Share { memory: 75, swap: 50, tasks: 25 };
/// The share of all runs together. The remainder lets the operator log in and end runs.
const ALL_RUNS: Share = Share { memory: 90, swap: 75, tasks: 75 };
/// A tmpfs may have one inode for this many bytes of its size. An inode takes about 1 KiB of memory that cannot be
/// swapped out, so a directory full of empty files stays within its size.
const BYTES_PER_INODE: u64 = 4 << 10;
/// The lowest limit on a tmpfs's inodes. It keeps a run with a small `limits.memory` from running out of inodes before
/// it runs out of space.
const MIN_INODES: u64 = 1 << 16;

/// Bytes of memory and of swap, and a number of processes and threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capacity {
    pub memory: u64,
    pub swap: u64,
    pub tasks: u64,
}

impl Capacity {
    pub fn of_host() -> Result<Self> {
        let read = |path: &str| read_to_string(path).context(format_args!("cannot read {path}"));
        let number = |path: &str| read(path)?.trim().parse::<u64>().context(format_args!("cannot read {path}"));
        let meminfo = read("/proc/meminfo")?;
        let memory = counter(&meminfo, "MemTotal:").ok_or_else(|| Error::new("/proc/meminfo has no MemTotal"))?;
        let pid_max = number("/proc/sys/kernel/pid_max")?;
        Ok(Self {
            memory: memory << 10,
            swap: counter(&meminfo, "SwapTotal:").unwrap_or(0) << 10,
            // Some container runtimes have no such file.
            tasks: number("/proc/sys/kernel/threads-max").map_or(pid_max, |threads| threads.min(pid_max)),
        })
    }

    /// Lowers the capacity to the limits of the container's cgroup. A host's root cgroup has none.
    pub fn within_container(self) -> Self {
        let Some(top) = peer::cgroup_root() else { return self };
        let limit = |file| read_to_string(top.join(file)).ok().and_then(|text| text.trim().parse().ok());
        let lowered = |capacity: u64, file| limit(file).map_or(capacity, |limit| capacity.min(limit));
        Self {
            memory: lowered(self.memory, "memory.max"),
            swap: lowered(self.swap, "memory.swap.max"),
            tasks: lowered(self.tasks, "pids.max"),
        }
    }

    pub fn for_one_run(self) -> Self {
        self.share(ONE_RUN)
    }

    pub fn for_all_runs(self) -> Self {
        self.share(ALL_RUNS)
    }

    fn share(self, share: Share) -> Self {
        let whole_mebibytes = |bytes: u64, percent: u64| ((bytes >> 20) * percent / 100) << 20;
        Self {
            memory: whole_mebibytes(self.memory, share.memory),
            swap: whole_mebibytes(self.swap, share.swap),
            tasks: self.tasks * share.tasks / 100,
        }
    }

    /// Returns the size limit of each private directory of a run on this host. Files in a tmpfs count towards the run's
    /// memory, so by default a full directory leaves half of that memory to the programs.
    pub fn private_bytes(self, limits: &Limits) -> u64 {
        limits.memory.unwrap_or(self.for_one_run().memory / 2)
    }
}

/// Returns the mount options of the tmpfs for a private directory of this size.
pub fn tmpfs_options(bytes: u64) -> String {
    format!("mode=1777,size={bytes},nr_inodes={}", (bytes / BYTES_PER_INODE).max(MIN_INODES))
}

/// Makes this process and its descendants the OOM killer's first choice. Among them, the largest is still killed first.
pub fn volunteer_for_oom_killer() {
    // A container may refuse this write. The setting is only a default, so the run starts without it.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: Capacity = Capacity { memory: 16 << 30, swap: 0, tasks: 32_768 };

    #[test]
    fn one_run_gets_less_than_all_runs_and_those_less_than_the_host() {
        assert_eq!(HOST.for_one_run(), Capacity { memory: 12 << 30, swap: 0, tasks: 8192 });
        assert_eq!(HOST.for_all_runs(), Capacity { memory: 14_745 << 20, swap: 0, tasks: 24_576 });
    }

    #[test]
    fn a_declared_limit_on_memory_sizes_the_private_directories() {
        let options = |memory| tmpfs_options(HOST.private_bytes(&Limits { memory, ..Limits::default() }));
        assert_eq!(options(None), "mode=1777,size=6442450944,nr_inodes=1572864");
        assert_eq!(options(Some(1 << 20)), "mode=1777,size=1048576,nr_inodes=65536");
    }
}
