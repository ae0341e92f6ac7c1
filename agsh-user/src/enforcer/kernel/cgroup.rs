//! A run's cgroup: what marks its processes for the hooks, and what holds its limits.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt as _;
use std::path::PathBuf;
use std::time::Duration;

use crate::error::{Doing as _, Error, Result};
use crate::policy::Limits;
use crate::worker::messages::{Limit, WORKER_THREADS};

const CPU_PERIOD_MICROS: u64 = 100_000;
/// How long killed processes get to be gone. One stuck in the kernel keeps its cgroup, and its cage.
const EMPTYING: Duration = Duration::from_secs(10);

pub struct Cgroup {
    pub path: PathBuf,
    pub id: u64,
}

impl Cgroup {
    /// Opens the cgroup, and makes it first if it is not there.
    pub fn ensure(path: PathBuf) -> Result<Self> {
        fs::create_dir_all(&path).doing(format_args!("create the cgroup {}", path.display()))?;
        Self::open(path)
    }

    pub fn open(path: PathBuf) -> Result<Self> {
        let id = fs::metadata(&path).doing(format_args!("open the cgroup {}", path.display()))?.ino();
        Ok(Self { path, id })
    }

    pub fn directory(&self) -> Result<File> {
        File::open(&self.path).doing(format_args!("open the cgroup {}", self.path.display()))
    }

    pub fn children(&self) -> Vec<Self> {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        entries.filter(|entry| entry.path().is_dir()).filter_map(|entry| Self::open(entry.path()).ok()).collect()
    }

    fn write(&self, file: &str, value: impl std::fmt::Display) -> Result<()> {
        let path = self.path.join(file);
        fs::write(&path, value.to_string()).doing(format_args!("write {value} to {}", path.display()))
    }

    pub fn freeze(&self, frozen: bool) -> Result<()> {
        self.write("cgroup.freeze", u8::from(frozen))
    }

    /// Turns a controller on from the root down. It is left off until a run asks for its limit.
    fn enable(&self, controller: &str) -> Result<()> {
        let above: Vec<_> = self.path.ancestors().skip(1).take(2).collect();
        above.iter().rev().try_for_each(|cgroup| fs::write(cgroup.join("cgroup.subtree_control"), format!("+{controller}"))).map_err(
            |error| Error(format!("the manifest sets a limit that needs cgroup v2's {controller} controller, which this host does not offer: {error}")),
        )
    }

    pub fn limit(&self, limits: &Limits) -> Result<()> {
        if let Some(bytes) = limits.memory {
            self.enable("memory")?;
            self.write("memory.max", bytes)?;
            // Otherwise the limit would only move memory to swap. Without swap accounting there is no such file.
            if self.path.join("memory.swap.max").exists() {
                self.write("memory.swap.max", 0)?;
            }
        }
        if let Some(processes) = limits.processes {
            const PID_MAX_LIMIT: u64 = 4 << 20;
            self.enable("pids")?;
            self.write("pids.max", processes.saturating_add(WORKER_THREADS).min(PID_MAX_LIMIT))?;
        }
        if let Some(millicpus) = limits.millicpus {
            self.enable("cpu")?;
            let quota = millicpus.saturating_mul(CPU_PERIOD_MICROS / 1000);
            self.write("cpu.max", format_args!("{quota} {CPU_PERIOD_MICROS}"))?;
        }
        Ok(())
    }

    /// How often each limit was hit. Being throttled counts once, however long it goes on.
    pub fn limits_hit(&self, limits: &Limits) -> BTreeMap<Limit, u64> {
        let counter = |set: Option<u64>, file: &str, key: &str| {
            let text = set.and_then(|_| fs::read_to_string(self.path.join(file)).ok()).unwrap_or_default();
            text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok()).unwrap_or(0)
        };
        let counts = [
            (Limit::Memory, counter(limits.memory, "memory.events", "oom_kill")),
            (Limit::Processes, counter(limits.processes, "pids.events", "max")),
            (Limit::Cpus, counter(limits.millicpus, "cpu.stat", "nr_throttled").min(1)),
        ];
        counts.into_iter().filter(|&(_, count)| count > 0).collect()
    }

    /// Kills whatever is left in it, and removes it.
    pub fn destroy(&self) -> Result<()> {
        const PAUSE: Duration = Duration::from_millis(2);
        let deadline = std::time::Instant::now() + EMPTYING;
        loop {
            match fs::remove_dir(&self.path) {
                Err(error) if error.kind() == ErrorKind::ResourceBusy && std::time::Instant::now() < deadline => {
                    self.write("cgroup.kill", 1)?;
                    self.children().iter().try_for_each(Self::destroy)?;
                    std::thread::sleep(PAUSE);
                }
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
                result => return result.doing(format_args!("remove the cgroup {}", self.path.display())),
            }
        }
    }
}
