//! Reads how much memory and how many tasks a run uses.

use std::os::unix::fs::MetadataExt as _;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use agsh_base::sync::lock;
use agsh_ipc::limit::WORKER_THREADS;
use agsh_ipc::run::{RunRecord, Tier};
use agsh_policy::Limits;
use agsh_sys::peer;
use agsh_sys::usage::{self, DescendantMeter, Usage};

/// Where a run's current usage is read from.
pub(crate) enum UsageSource {
    /// The cgroup's directory, or `None` if it could not be found.
    Cgroup(Option<PathBuf>),
    /// The worker's descendants in `/proc`. A page that several of them share is counted for each.
    Descendants(Mutex<DescendantMeter>),
}

impl UsageSource {
    pub(crate) fn of(record: &RunRecord) -> Self {
        match record.tier {
            Tier::Bpf => Self::Cgroup(cgroup_of(record)),
            Tier::Landlock => Self::Descendants(Mutex::new(DescendantMeter::of(record.worker.pid))),
        }
    }

    /// Reads the current usage. From a cgroup it reads only the resources that have a limit.
    pub(crate) fn read(&self, limits: &Limits) -> Option<Usage> {
        match self {
            Self::Cgroup(path) => {
                let path = path.as_deref()?;
                let memory = if limits.memory.is_some() { held_memory(path)? } else { 0 };
                let tasks = if limits.processes.is_some() { number(path, "pids.current")? } else { 0 };
                Some(Usage { memory, tasks: tasks.saturating_sub(WORKER_THREADS), ..Usage::default() })
            }
            Self::Descendants(family) => {
                let mut processes = usage::open().ok()?;
                lock(family).measure(&usage::list(&mut processes), None)
            }
        }
    }
}

fn cgroup_of(record: &RunRecord) -> Option<PathBuf> {
    let parents = std::fs::read_dir(peer::cgroup_root()?).ok()?.flatten();
    let mut candidates = parents.map(|parent| parent.path().join(record.id.to_string()));
    candidates.find(|path| path.metadata().is_ok_and(|found| Some(found.ino()) == record.cgroup_id))
}

fn number(cgroup: &Path, file: &str) -> Option<u64> {
    std::fs::read_to_string(cgroup.join(file)).ok()?.trim().parse().ok()
}

/// Returns the cgroup's memory without reclaimable caches, which fill any cgroup to its limit.
fn held_memory(cgroup: &Path) -> Option<u64> {
    let stat = std::fs::read_to_string(cgroup.join("memory.stat")).ok()?;
    let caches = ["active_file", "inactive_file", "slab_reclaimable"].map(|key| usage::counter(&stat, key));
    Some(number(cgroup, "memory.current")?.saturating_sub(caches.into_iter().sum::<Option<u64>>()?))
}
