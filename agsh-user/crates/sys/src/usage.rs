//! Measures the current resource usage of a process's descendants through `/proc`.

use std::collections::{HashMap, HashSet};

use agsh_base::text;
use nix::dir::Dir;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;

use crate::stat::{Stat, TICKS_PER_SECOND};

const MILLIS_PER_TICK: u64 = 1000 / TICKS_PER_SECOND;

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Anonymous, shared and swapped memory in bytes. File-backed pages are left out, since the kernel can reclaim
    /// them.
    pub memory: u64,
    /// The number of threads, including each process's main thread.
    pub tasks: u64,
    /// The CPU time, including that of descendants that have exited.
    pub cpu_millis: u64,
}

/// A pid and the inode number of its directory in `/proc`. A later process that reuses the pid gets another inode.
pub type Listed = (i32, u64);

pub fn open() -> nix::Result<Dir> {
    Dir::open("/proc", OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty())
}

/// Lists the processes in `/proc`, which must have been opened with [`open`].
pub fn list(processes: &mut Dir) -> Vec<Listed> {
    let listed = |entry: nix::dir::Entry| Some((entry.file_name().to_str().ok()?.parse().ok()?, entry.ino()));
    processes.iter().flatten().filter_map(listed).collect()
}

/// Measures the descendants of a process that adopts its orphans, such as a subreaper.
pub struct DescendantMeter {
    root: i32,
    /// The processes that are known not to be descendants. They can never become one, so they are not read again.
    unrelated: HashSet<Listed>,
}

impl DescendantMeter {
    pub fn of(root: i32) -> Self {
        Self { root, unrelated: HashSet::new() }
    }

    /// Returns the usage of the descendants among `listed`, or `None` if the root process cannot be read.
    ///
    /// Pages that are shared after a fork are counted once for each process. Only if that sum reaches `memory_limit` is
    /// the slower but exact proportional set size used, for the processes that the caller may ptrace.
    pub fn measure(&mut self, listed: &[Listed], memory_limit: Option<u64>) -> Option<Usage> {
        let cpu_millis = Stat::read(self.root).ok()?.cpu_ticks * MILLIS_PER_TICK;
        let (unrelated, unknown): (Vec<Listed>, _) = listed.iter().partition(|entry| self.unrelated.contains(entry));
        let known: HashSet<_> = unrelated.iter().map(|(pid, _)| *pid).chain([0]).collect();
        self.unrelated = unrelated.into_iter().collect();
        let stats: HashMap<_, _> = unknown.iter().filter_map(|&(pid, _)| Some((pid, Stat::read(pid).ok()?))).collect();

        let mut usage = Usage { cpu_millis, ..Usage::default() };
        let mut members = Vec::new();
        for (entry, stat) in unknown.iter().filter_map(|entry| Some((entry, stats.get(&entry.0)?))) {
            // The search is bounded, because pids that were reused while /proc was being read could form a cycle.
            let ancestors = std::iter::successors(Some(stat.parent), |pid| Some(stats.get(pid)?.parent));
            match ancestors.take(stats.len() + 1).find(|pid| *pid == self.root || known.contains(pid)) {
                Some(pid) if pid == self.root => {
                    usage.tasks += stat.threads;
                    usage.cpu_millis += stat.cpu_ticks * MILLIS_PER_TICK;
                    members.push(entry.0);
                }
                Some(_) => {
                    self.unrelated.insert(*entry);
                }
                None => {}
            }
        }
        usage.memory = members.iter().filter_map(|&pid| resident(pid)).sum();
        if memory_limit.is_some_and(|limit| usage.memory >= limit) {
            usage.memory = members.iter().filter_map(|&pid| proportional(pid).or_else(|| resident(pid))).sum();
        }
        Some(usage)
    }
}

fn resident(pid: i32) -> Option<u64> {
    sum_fields(pid, "status", &["RssAnon:", "RssShmem:", "VmSwap:"])
}

/// Returns the proportional set size. Reading it needs permission to ptrace the process.
fn proportional(pid: i32) -> Option<u64> {
    sum_fields(pid, "smaps_rollup", &["Pss_Anon:", "Pss_Shmem:", "SwapPss:"])
}

/// Sums the values of `keys`, which are in kB, in a file of `/proc/PID`. The result is in bytes.
fn sum_fields(pid: i32, file: &str, keys: &[&str]) -> Option<u64> {
    let text = text::from_bytes(&std::fs::read(format!("/proc/{pid}/{file}")).ok()?);
    keys.iter().map(|key| counter(&text, key)).sum::<Option<u64>>().map(|sum| sum << 10)
}

/// Returns the number that follows `key`, in a text that has one key and value per line.
pub fn counter(text: &str, key: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| if words.next()? == key { words.next()?.parse().ok() } else { None })
}
