//! What a process's descendants use now, from procfs.

use std::collections::{HashMap, HashSet};

use agsh_base::text;
use nix::dir::Dir;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;

use crate::stat::{Stat, TICKS_A_SECOND};

const MILLIS_A_TICK: u64 = 1000 / TICKS_A_SECOND;

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// In bytes, without the pages of files, which the kernel can take back.
    pub memory: u64,
    /// Processes and their threads.
    pub tasks: u64,
    /// With that of the descendants that have ended.
    pub cpu_millis: u64,
}

/// A process id, and the inode of its directory, which a later process with that id does not share.
pub type Listed = (i32, u64);

pub fn open() -> nix::Result<Dir> {
    Dir::open("/proc", OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty())
}

/// The processes in `/proc`.
pub fn list(processes: &mut Dir) -> Vec<Listed> {
    let listed = |entry: nix::dir::Entry| Some((entry.file_name().to_str().ok()?.parse().ok()?, entry.ino()));
    processes.iter().flatten().filter_map(listed).collect()
}

/// The descendants of a process that adopts their orphans.
pub struct Family {
    root: i32,
    /// No process ever becomes a descendant, so these need not be read again.
    strangers: HashSet<Listed>,
}

impl Family {
    pub fn of(root: i32) -> Self {
        Self { root, strangers: HashSet::new() }
    }

    /// `None` if the root cannot be read. Pages that processes share after a fork count for each of them,
    /// unless the sum comes to `memory_limit`, which is worth the slower and exact count.
    pub fn measure(&mut self, listed: &[Listed], memory_limit: Option<u64>) -> Option<Usage> {
        let cpu_millis = Stat::read(self.root).ok()?.cpu_ticks * MILLIS_A_TICK;
        let (strangers, unknown): (Vec<Listed>, _) = listed.iter().partition(|entry| self.strangers.contains(entry));
        let known: HashSet<_> = strangers.iter().map(|(pid, _)| *pid).chain([0]).collect();
        self.strangers = strangers.into_iter().collect();
        let stats: HashMap<_, _> = unknown.iter().filter_map(|&(pid, _)| Some((pid, Stat::read(pid).ok()?))).collect();

        let (mut usage, mut members) = (Usage { cpu_millis, ..Usage::default() }, Vec::new());
        for (entry, stat) in unknown.iter().filter_map(|entry| Some((entry, stats.get(&entry.0)?))) {
            // The bound is for a ring of parents, which ids that were reused during the reading could make.
            let ancestors = std::iter::successors(Some(stat.parent), |pid| Some(stats.get(pid)?.parent));
            match ancestors.take(stats.len() + 1).find(|pid| *pid == self.root || known.contains(pid)) {
                Some(pid) if pid == self.root => {
                    usage.tasks += stat.threads;
                    usage.cpu_millis += stat.cpu_ticks * MILLIS_A_TICK;
                    members.push(entry.0);
                }
                Some(_) => drop(self.strangers.insert(*entry)),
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
    kilobytes(pid, "status", &["RssAnon:", "RssShmem:", "VmSwap:"])
}

/// Only for a process that this one may trace.
fn proportional(pid: i32) -> Option<u64> {
    kilobytes(pid, "smaps_rollup", &["Pss_Anon:", "Pss_Shmem:", "SwapPss:"])
}

/// The sum of some lines of a process's file, in bytes.
fn kilobytes(pid: i32, file: &str, keys: &[&str]) -> Option<u64> {
    let text = text::from_bytes(&std::fs::read(format!("/proc/{pid}/{file}")).ok()?);
    keys.iter().map(|key| counter(&text, key)).sum::<Option<u64>>().map(|sum| sum << 10)
}

/// The number after `key`, in a file that has one on each line.
pub fn counter(text: &str, key: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| if words.next()? == key { words.next()?.parse().ok() } else { None })
}
