//! Cleans up after a run in the Landlock tier, which has no PID namespace to kill the run's processes and no private
//! mount to discard its temporary files.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt as _;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use agsh_base::sync::lock;
use agsh_sys::process::{ANY_EXIT, MAX_PID, has_child};
use agsh_sys::usage;
use nix::dir::Dir;
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{Pid, getpgid, getpgrp};

/// The pause between rounds, in which killed processes exit and their children are reparented to the worker.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

pub(crate) struct Cleanup<'a> {
    pub processes: &'a Mutex<Dir>,
    pub temporary: &'a Path,
}

impl Cleanup<'_> {
    /// Kills and reaps all descendants, and empties the temporary directory. No other thread may start or reap a child
    /// once this is called.
    pub(crate) fn run(self) {
        while has_child(Id::All) {
            let listed = usage::list(&mut lock(self.processes)).into_iter().map(|(pid, _)| pid);
            // If /proc is mounted with `hidepid`, it omits processes that are not dumpable, so fall back to trying
            // every pid.
            if kill_children(listed) == 0 {
                kill_children(1..=MAX_PID);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        remove_contents(self.temporary);
    }
}

/// Kills the `candidates` that are children of this process, and returns their number. A child's pid cannot be reused
/// until the child is reaped, so no signal can reach a process outside the run.
fn kill_children(candidates: impl Iterator<Item = i32>) -> usize {
    let mut count = 0;
    for child in candidates.map(Pid::from_raw) {
        if !has_child(Id::Pid(child)) {
            continue;
        }
        count += 1;
        let _ = kill(child, Signal::SIGKILL);
        if waitid(Id::Pid(child), ANY_EXIT | WaitPidFlag::WNOWAIT) == Ok(WaitStatus::StillAlive) {
            continue;
        }
        // Killing the process group catches a chain of processes that forks faster than /proc can be read. The unreaped
        // child keeps the group's id from being reused, and the group is in a session that began inside the run.
        if let Ok(group) = getpgid(Some(child))
            && group != getpgrp()
            && group.as_raw() > 1
        {
            let _ = killpg(group, Signal::SIGKILL);
        }
        let _ = waitid(Id::Pid(child), ANY_EXIT);
    }
    count
}

/// Removes the contents of `directory`. Removing the directory itself needs a right on its parent, so the enforcer does
/// that.
fn remove_contents(directory: &Path) {
    // Some tools make their cache directories read-only, which would block the removal.
    let mut pending = vec![directory.to_owned()];
    while let Some(path) = pending.pop() {
        if path.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            let _ = fs::set_permissions(&path, Permissions::from_mode(0o700));
            pending.extend(fs::read_dir(&path).into_iter().flatten().flatten().map(|entry| entry.path()));
        }
    }
    let _ = fs::remove_dir_all(directory);
}
