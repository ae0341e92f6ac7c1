//! Whether a run may make another call: what it uses now against its limits, and then its budget.

use std::os::unix::fs::MetadataExt as _;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use agsh_base::sync::lock;
use agsh_ipc::limit::WORKER_THREADS;
use agsh_ipc::run::{RunRecord, Tier};
use agsh_policy::Limits;
use agsh_sys::peer;
use agsh_sys::usage::{self, Family, Usage};
use agsh_verbs::Refusal;

use crate::run::Run;

/// The kernel kills a process before its cgroup quite reaches the limit, so a run is full a little earlier.
const FULL_PERCENT: u128 = 95;

/// Where a run's present use is read.
pub enum UsageSource {
    /// `None` if it could not be found.
    Cgroup(Option<PathBuf>),
    Descendants(Mutex<Family>),
}

impl UsageSource {
    pub fn of(record: &RunRecord) -> Self {
        match record.tier {
            Tier::Bpf => Self::Cgroup(cgroup_of(record)),
            Tier::Landlock => Self::Descendants(Mutex::new(Family::of(record.worker.pid))),
        }
    }

    /// A cgroup counts only what has a limit.
    fn read(&self, limits: &Limits) -> Option<Usage> {
        match self {
            Self::Cgroup(path) => {
                let path = path.as_deref()?;
                let memory = if limits.memory.is_some() { held_memory(path)? } else { 0 };
                let tasks = if limits.processes.is_some() { number(path, "pids.current")? } else { 0 };
                Some(Usage { memory, tasks: tasks.saturating_sub(WORKER_THREADS), ..Usage::default() })
            }
            Self::Descendants(family) => {
                let mut processes = usage::open().ok()?;
                lock(family).measure(&usage::list(&mut processes), limits.memory)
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

/// Caches fill any cgroup to its limit, and give way when memory is needed.
fn held_memory(cgroup: &Path) -> Option<u64> {
    let stat = std::fs::read_to_string(cgroup.join("memory.stat")).ok()?;
    let caches = ["active_file", "inactive_file", "slab_reclaimable"].map(|key| usage::counter(&stat, key));
    Some(number(cgroup, "memory.current")?.saturating_sub(caches.into_iter().sum::<Option<u64>>()?))
}

/// Charges the call if it is admitted.
pub(crate) fn admit(run: &Run, verb: &str, at_the_limit: bool) -> Result<(), Box<Refusal>> {
    let refuse = |rule: String, why: String| {
        Box::new(Refusal { action: "quota".into(), ..Refusal::fixed("call", "call", verb.into(), &rule, &why) })
    };
    if !at_the_limit && let Some((rule, state)) = overuse(run) {
        let why = format!("{state} ({rule}). End something with kill_process, or wait until it ends.");
        return Err(refuse(rule, why));
    }
    run.context.calls.charge(1).map_err(|limit| {
        let rule = format!("budget.calls = {limit}");
        let why = format!(
            "the run has used up its calls ({rule}). No later call will be taken; stop, and say what is left to do."
        );
        refuse(rule, why)
    })
}

/// The limit that the run is at, and what it uses.
fn overuse(run: &Run) -> Option<(String, String)> {
    let evaluator = run.context.evaluator();
    let limits = &evaluator.sealed().limits;
    limits.memory.or(limits.processes)?;
    let Some(Usage { memory, tasks, .. }) = run.gauge.read(limits) else {
        return Some(("limits".into(), "what the run uses cannot be read, so it is taken to be at its limits".into()));
    };
    if let Some(limit) = limits.memory.filter(|&limit| u128::from(memory) * 100 >= u128::from(limit) * FULL_PERCENT) {
        let rule = format!("limits.memory = \"{}MiB\"", limit >> 20);
        return Some((rule, format!("the run holds {} MiB of memory", memory >> 20)));
    }
    let limit = limits.processes.filter(|&limit| tasks >= limit)?;
    Some((format!("limits.processes = {limit}"), format!("the run has {tasks} processes and threads")))
}
