//! Clears a run away where there is no PID namespace or private mount to do it.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt as _;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use agsh_base::sync::lock;
use agsh_sys::process::{ANY_END, MAX_PID, has_child};
use agsh_sys::usage;
use nix::dir::Dir;
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{Pid, getpgid, getpgrp};

/// Time for the killed to die, and so hand their own children to the worker.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

pub(crate) struct Cleanup<'a> {
    pub processes: &'a Mutex<Dir>,
    pub temporary: &'a Path,
}

impl Cleanup<'_> {
    /// Nothing else may start or reap a child from here on.
    pub(crate) fn run(self) {
        while has_child(Id::All) {
            let listed = usage::list(&mut lock(self.processes)).into_iter().map(|(pid, _)| pid);
            // Under `hidepid`, /proc leaves out a process that is not dumpable.
            if kill_children(listed) == 0 {
                kill_children(1..=MAX_PID);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        remove_contents(self.temporary);
    }
}

/// Kills those of `candidates` that are this process's children, and returns how many were. A child
/// keeps its id until it is reaped, so no signal can reach a process outside the run.
fn kill_children(candidates: impl Iterator<Item = i32>) -> usize {
    let end = |&child: &Pid| {
        let _ = kill(child, Signal::SIGKILL);
        if waitid(Id::Pid(child), ANY_END | WaitPidFlag::WNOWAIT) == Ok(WaitStatus::StillAlive) {
            return;
        }
        // This catches a line of processes that forks faster than /proc can be read. A dead child holds on
        // to its group's id, and the group is in a session that began within the run.
        if let Some(group) = getpgid(Some(child)).ok().filter(|&group| group != getpgrp() && group.as_raw() > 1) {
            let _ = killpg(group, Signal::SIGKILL);
        }
        let _ = waitid(Id::Pid(child), ANY_END);
    };
    candidates.map(Pid::from_raw).filter(|&pid| has_child(Id::Pid(pid))).inspect(end).count()
}

/// Removing the directory itself takes a right on its parent, so the enforcer does that.
fn remove_contents(directory: &Path) {
    // Some tools leave their caches read-only.
    let mut pending = vec![directory.to_owned()];
    while let Some(path) = pending.pop() {
        if path.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            let _ = fs::set_permissions(&path, Permissions::from_mode(0o700));
            pending.extend(fs::read_dir(&path).into_iter().flatten().flatten().map(|entry| entry.path()));
        }
    }
    let _ = fs::remove_dir_all(directory);
}
