//! A run's cgroup, which identifies its processes to the hooks and enforces its resource limits.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt as _;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use agsh_base::error::{Context as _, Result};
use agsh_ipc::capacity::Capacity;
use agsh_ipc::limit::{DefaultLimits, Limit, WORKER_THREADS};
use agsh_policy::Limits;
use agsh_sys::usage::counter;

const CPU_PERIOD_MICROS: u64 = 100_000;
/// How long to wait for killed processes to exit. One that is stuck in the kernel keeps its cgroup, and stays confined.
const DESTROY_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Cgroup {
    pub path: PathBuf,
    /// The inode number of the cgroup's directory, which is also the id that BPF programs see.
    pub id: u64,
}

impl Cgroup {
    /// Opens the cgroup, and makes it first if it is not there.
    pub fn ensure(path: PathBuf) -> Result<Self> {
        fs::create_dir_all(&path).context(format_args!("cannot create the cgroup {}", path.display()))?;
        Self::open(path)
    }

    pub fn open(path: PathBuf) -> Result<Self> {
        let id = fs::metadata(&path).context(format_args!("cannot open the cgroup {}", path.display()))?.ino();
        Ok(Self { path, id })
    }

    pub fn directory(&self) -> Result<File> {
        File::open(&self.path).context(format_args!("cannot open the cgroup {}", self.path.display()))
    }

    pub(crate) fn kill(&self) -> Result<()> {
        self.write("cgroup.kill", 1)
    }

    pub fn children(&self) -> Vec<Self> {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        entries.filter(|entry| entry.path().is_dir()).filter_map(|entry| Self::open(entry.path()).ok()).collect()
    }

    fn write(&self, file: &str, value: impl std::fmt::Display) -> Result<()> {
        let path = self.path.join(file);
        fs::write(&path, value.to_string()).context(format_args!("cannot write {value} to {}", path.display()))
    }

    pub fn freeze(&self, frozen: bool) -> Result<()> {
        self.write("cgroup.freeze", u8::from(frozen))
    }

    /// Enables a controller for the children of this cgroup, which must be the parent cgroup of all runs.
    pub(crate) fn enable_for_children(&self, controller: &str) -> std::io::Result<()> {
        enable_for_children(&self.path, controller)
    }

    /// Enables a controller for this cgroup, which must be a run's.
    fn enable(&self, controller: &str) -> std::io::Result<()> {
        enable_for_children(self.path.parent().unwrap_or(&self.path), controller)
    }

    fn require(&self, controller: &str) -> Result<()> {
        self.enable(controller).context(format_args!(
            "the manifest sets a limit that needs cgroup v2's {controller} controller, which this host does not offer"
        ))
    }

    /// Limits swap. It does nothing on a host without swap accounting, which has no `memory.swap.max`.
    fn limit_swap(&self, bytes: u64) -> Result<()> {
        if self.path.join("memory.swap.max").exists() { self.write("memory.swap.max", bytes) } else { Ok(()) }
    }

    /// Sets the parent cgroup's limits, which bound all runs together. A limit that is already set may be the
    /// operator's, and is left alone.
    pub(crate) fn limit_all_runs(&self, share: Capacity) -> Result<()> {
        for (file, value) in [("memory.max", share.memory), ("memory.swap.max", share.swap), ("pids.max", share.tasks)]
        {
            if self.read(file).trim() == "max" {
                self.write(file, value)?;
            }
        }
        Ok(())
    }

    /// Reads one of the cgroup's files. The result is empty if the file's controller is not enabled.
    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path.join(file)).unwrap_or_default()
    }

    /// Applies the manifest's `limits`, and the default `share` where the manifest sets none. Returns the defaults that
    /// were applied. A missing controller is an error only if the manifest sets a limit that needs it.
    pub fn limit(&self, limits: &Limits, share: Capacity) -> Result<DefaultLimits> {
        const PID_MAX_LIMIT: u64 = 4 << 20;
        let mut defaults = DefaultLimits::default();
        if let Some(bytes) = limits.memory {
            self.require("memory")?;
            self.write("memory.max", bytes)?;
            // Otherwise the limit would only move memory to swap.
            self.limit_swap(0)?;
        } else if self.enable("memory").is_ok() {
            self.write("memory.max", share.memory)?;
            self.limit_swap(share.swap)?;
            defaults.memory = Some(share.memory);
        }
        if limits.processes.is_some() {
            self.require("pids")?;
        } else if self.enable("pids").is_ok() {
            defaults.processes = Some(share.tasks);
        }
        if let Some(processes) = limits.processes.or(defaults.processes) {
            self.write("pids.max", processes.saturating_add(WORKER_THREADS).min(PID_MAX_LIMIT))?;
        }
        if let Some(millicpus) = limits.millicpus {
            self.require("cpu")?;
            let quota = millicpus.saturating_mul(CPU_PERIOD_MICROS / 1000);
            self.write("cpu.max", format_args!("{quota} {CPU_PERIOD_MICROS}"))?;
        }
        Ok(defaults)
    }

    /// How often each limit was hit. Being throttled counts once, however long it goes on.
    pub fn limits_hit(&self) -> BTreeMap<Limit, u64> {
        let count = |file: &str, key: &str| counter(&self.read(file), key).unwrap_or(0);
        // `oom_kill` counts every kill, and `oom` only the times that this cgroup's own limit was the cause.
        let memory = if count("memory.events", "oom") > 0 { Limit::Memory } else { Limit::HostMemory };
        let counts = [
            (memory, count("memory.events", "oom_kill")),
            (Limit::Processes, count("pids.events", "max")),
            (Limit::Cpus, count("cpu.stat", "nr_throttled").min(1)),
        ];
        counts.into_iter().filter(|&(_, count)| count > 0).collect()
    }

    /// Kills any process that is left in the cgroup, and removes the cgroup.
    pub(crate) fn destroy(&self) -> Result<()> {
        const POLL_INTERVAL: Duration = Duration::from_millis(2);
        let deadline = Instant::now() + DESTROY_TIMEOUT;
        loop {
            match fs::remove_dir(&self.path) {
                Err(error) if error.kind() == ErrorKind::ResourceBusy && Instant::now() < deadline => {
                    self.kill()?;
                    self.children().iter().try_for_each(Self::destroy)?;
                    std::thread::sleep(POLL_INTERVAL);
                }
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
                result => return result.context(format_args!("cannot remove the cgroup {}", self.path.display())),
            }
        }
    }
}

/// Enables a controller in the `cgroup.subtree_control` of the top cgroup, and then of `parent`. That is the parent
/// cgroup of all runs, which lies directly beneath the top.
fn enable_for_children(parent: &Path, controller: &str) -> std::io::Result<()> {
    for cgroup in parent.parent().into_iter().chain([parent]) {
        let file = cgroup.join("cgroup.subtree_control");
        // The file is read first, since a write takes a lock that all cgroups of the host share.
        if !fs::read_to_string(&file)?.split_whitespace().any(|name| name == controller) {
            if cgroup != parent {
                move_processes_down(cgroup)?;
            }
            fs::write(file, format!("+{controller}"))?;
        }
    }
    Ok(())
}

/// Moves the processes of a container's cgroup into a child of it, since only the host's root cgroup may have both
/// processes and controllers for its children. A runtime that starts a further process puts it with the first.
fn move_processes_down(cgroup: &Path) -> std::io::Result<()> {
    /// A process may fork while it is being moved.
    const MAX_ROUNDS: usize = 100;
    // The host's root cgroup is the only one without this file.
    if !cgroup.join("cgroup.type").exists() {
        return Ok(());
    }
    let child = cgroup.join("init");
    for _ in 0..MAX_ROUNDS {
        let processes = fs::read_to_string(cgroup.join("cgroup.procs"))?;
        if processes.is_empty() {
            return Ok(());
        }
        fs::create_dir_all(&child)?;
        // A process of another PID namespace is listed as 0, which in a write stands for the writer.
        for pid in processes.lines().filter(|pid| *pid != "0") {
            let _ = fs::write(child.join("cgroup.procs"), pid);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Err(ErrorKind::ResourceBusy.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHARE: Capacity = Capacity { memory: 1 << 30, swap: 0, tasks: 100 };

    #[test]
    fn a_missing_controller_refuses_only_a_run_that_declares_its_limit() {
        let root = tempfile::tempdir().unwrap();
        let run = Cgroup::ensure(root.path().join("agsh/run")).unwrap();
        let declared = Limits { processes: Some(5), ..Limits::default() };
        assert_eq!(run.limit(&Limits::default(), SHARE).unwrap(), DefaultLimits::default());
        assert!(run.limit(&declared, SHARE).unwrap_err().to_string().contains("pids controller"));

        for cgroup in run.path.ancestors().skip(1).take(2) {
            fs::write(cgroup.join("cgroup.subtree_control"), "memory pids").unwrap();
        }
        assert_eq!(run.limit(&declared, SHARE).unwrap(), DefaultLimits { memory: Some(1 << 30), processes: None });
        assert_eq!([run.read("memory.max"), run.read("pids.max")], ["1073741824", "8"]);
    }

    #[test]
    fn the_operators_bound_on_all_runs_stays() {
        let root = tempfile::tempdir().unwrap();
        let parent = Cgroup::open(root.path().into()).unwrap();
        parent.write("memory.max", "max\n").unwrap();
        parent.write("pids.max", 7).unwrap();
        parent.limit_all_runs(SHARE).unwrap();
        assert_eq!([parent.read("memory.max"), parent.read("pids.max")], ["1073741824", "7"]);
    }

    #[test]
    fn a_kill_for_the_hosts_lack_of_memory_is_not_blamed_on_the_runs_limit() {
        let root = tempfile::tempdir().unwrap();
        let run = Cgroup::open(root.path().into()).unwrap();
        for (events, limit) in [("oom 0\noom_kill 2", Limit::HostMemory), ("oom 1\noom_kill 2", Limit::Memory)] {
            run.write("memory.events", events).unwrap();
            assert_eq!(run.limits_hit(), [(limit, 2)].into());
        }
    }
}
