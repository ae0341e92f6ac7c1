//! Identifies processes, and the peer of a Unix socket, from information that the kernel provides.

use std::collections::BTreeMap;
use std::fs::DirEntry;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::DirEntryExt as _;
use std::path::PathBuf;

use agsh_base::error::{Context as _, Error, Result};
use nix::sys::socket::{getsockopt, sockopt};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
use serde::{Deserialize, Serialize};

use crate::process::PidFd;
use crate::stat::{Stat, TICKS_PER_SECOND};
use crate::{clock, socket};

/// The name of the parent cgroup of an installation's runs starts with this prefix, for every installation on a host.
pub const PARENT_CGROUP_PREFIX: &str = "agsh";
/// A caller with more ancestors than this is rejected, because each ancestor costs the services a read of `/proc`.
const MAX_ANCESTORS: usize = 128;
/// How many ancestors may exit while they are being read. An ancestor that `/proc` hides would otherwise loop for ever.
const MAX_RESTARTS: usize = 3;

/// Identifies a process by its pid and start time, so that it is not confused with a later process that reuses the pid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: i32,
    pub start_ticks: u64,
}

impl ProcessId {
    pub fn of(pid: i32) -> Result<Self> {
        Stat::read(pid).map(|stat| Self { pid, start_ticks: stat.start_ticks })
    }

    pub fn age_seconds(self) -> u64 {
        let now = clock::since_boot().as_secs();
        now.saturating_sub(self.start_ticks / TICKS_PER_SECOND)
    }

    /// Returns whether the process has exited. A zombie counts as exited.
    pub fn has_ended(self) -> bool {
        match PidFd::open(nix::unistd::Pid::from_raw(self.pid)) {
            Ok(_) => Stat::read(self.pid).is_ok_and(|stat| stat.start_ticks != self.start_ticks || stat.state == 'Z'),
            Err(error) => error == nix::errno::Errno::ESRCH,
        }
    }

    pub fn is_stopped(self) -> bool {
        Stat::read(self.pid).is_ok_and(|stat| stat.start_ticks == self.start_ticks && stat.state == 'T')
    }

    /// Returns this process and its descendants, each after its parent.
    pub fn with_descendants(self) -> Vec<Self> {
        let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let mut children = BTreeMap::<i32, Vec<Self>>::new();
        for pid in entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
            if let Ok(Stat { parent, start_ticks, .. }) = Stat::read(pid) {
                children.entry(parent).or_default().push(Self { pid, start_ticks });
            }
        }
        if self.open().is_none() {
            return Vec::new();
        }
        let mut family = vec![self];
        let mut next = 0;
        while let Some(parent) = family.get(next) {
            family.extend(children.remove(&parent.pid).unwrap_or_default());
            next += 1;
        }
        family
    }

    /// Returns the directory of the process's cgroup, or `None` if it has exited or is not in a run's cgroup.
    pub fn sandbox(self) -> Option<PathBuf> {
        let cgroup = cgroup_of(self.pid).ok()?;
        // Opening the process afterwards confirms that the cgroup is not that of another process with the same pid.
        if sandbox_name(&cgroup).is_none() || self.open().is_none() {
            return None;
        }
        Some(cgroup_root()?.join(cgroup.trim_start_matches('/')))
    }

    /// Opens a pidfd for the process, or returns `None` if it no longer exists.
    pub fn open(self) -> Option<PidFd> {
        let handle = PidFd::open(nix::unistd::Pid::from_raw(self.pid)).ok()?;
        (Self::of(self.pid).ok()? == self).then_some(handle)
    }
}

#[derive(Debug)]
pub struct Peer {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub process: ProcessId,
    pub name: String,
    /// The peer's cgroup, as a path from the root of the cgroup hierarchy.
    pub cgroup: String,
    /// The peer's ancestors, starting with its parent. They show whether it belongs to a run that has no cgroup. The
    /// list is empty for a peer in a run's cgroup.
    pub ancestors: Vec<ProcessId>,
}

impl Peer {
    /// Identifies the process that connected. Fails if it has exited, because its run can then not be determined.
    pub fn of(socket: BorrowedFd<'_>) -> Result<Self> {
        let credentials = getsockopt(&socket, sockopt::PeerCredentials).context("cannot identify the caller")?;
        let groups = socket::peer_groups(socket).context("cannot read the caller's groups")?;
        let pid = credentials.pid();
        if pid == 0 {
            return Err(Error::new("the caller is outside the services' PID namespace, so it cannot be identified"));
        }
        let Stat { start_ticks, name, .. } = Stat::read(pid)?;
        let process = ProcessId { pid, start_ticks };
        let cgroup = cgroup_of(pid).context("cannot read the caller's cgroup")?;
        let ancestors = if sandbox_name(&cgroup).is_some() { Vec::new() } else { ancestors(pid, Stat::read)? };
        // From Linux 6.5, a pidfd of the peer confirms that its pid was not reused while /proc was being read.
        let gone = match getsockopt(&socket, sockopt::PeerPidfd) {
            Ok(handle) => PidFd::from(handle).has_ended(),
            Err(errno) => errno != nix::errno::Errno::ENOPROTOOPT,
        };
        if gone {
            return Err(Error::new("the caller has exited"));
        }
        Ok(Self { uid: credentials.uid(), gid: credentials.gid(), groups, process, name, cgroup, ancestors })
    }

    /// Returns the name of the run's cgroup that the peer is in. The run may belong to any installation on this host.
    pub fn sandbox_name(&self) -> Option<&str> {
        sandbox_name(&self.cgroup)
    }
}

/// Returns the ancestors of `pid`, its parent first. One of them may exit during the walk. The kernel then gives its
/// children another parent, so the walk starts again.
fn ancestors(pid: i32, mut read: impl FnMut(i32) -> Result<Stat>) -> Result<Vec<ProcessId>> {
    let mut found = Vec::new();
    let mut restarts = 0;
    let mut parent = read(pid)?.parent;
    while parent > 1 {
        if found.len() == MAX_ANCESTORS {
            return Err(Error::new(format!("the caller has over {MAX_ANCESTORS} ancestors")));
        }
        match read(parent) {
            Ok(stat) => {
                found.push(ProcessId { pid: parent, start_ticks: stat.start_ticks });
                parent = stat.parent;
            }
            Err(error) if restarts == MAX_RESTARTS => return Err(error),
            Err(_) => {
                restarts += 1;
                found.clear();
                parent = read(pid)?.parent;
            }
        }
    }
    Ok(found)
}

fn cgroup_of(pid: i32) -> std::io::Result<String> {
    let cgroups = std::fs::read(format!("/proc/{pid}/cgroup"))?;
    Ok(String::from_utf8_lossy(&cgroups).lines().find_map(|line| line.strip_prefix("0::")).unwrap_or("/").into())
}

pub fn cgroup_root() -> Option<PathBuf> {
    let is_mounted = |path: &&str| statfs(*path).is_ok_and(|found| found.filesystem_type() == CGROUP2_SUPER_MAGIC);
    ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].into_iter().find(is_mounted).map(Into::into)
}

/// Returns whether the cgroup with this id is that of a run, of any installation on this host.
pub fn is_sandbox_cgroup(id: u64) -> bool {
    let entries = |directory: PathBuf| std::fs::read_dir(directory).into_iter().flatten().flatten();
    let holds_runs = |top: &DirEntry| sandbox_name(&format!("/{}", top.file_name().display())).is_some();
    let parents = cgroup_root().into_iter().flat_map(entries).filter(holds_runs);
    parents.flat_map(|parent| entries(parent.path())).any(|sandbox| sandbox.ino() == id)
}

fn sandbox_name(cgroup: &str) -> Option<&str> {
    let mut names = cgroup.split('/').skip(1);
    let suffix = names.next()?.strip_prefix(PARENT_CGROUP_PREFIX)?;
    (suffix.is_empty() || suffix.starts_with('-')).then(|| names.next().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd as _;

    use super::*;

    #[test]
    fn the_peer_of_a_pair_is_this_process() {
        let (near, _far) = std::os::unix::net::UnixStream::pair().unwrap();
        let mut peer = Peer::of(near.as_fd()).unwrap();
        assert_eq!(peer.process.pid.cast_unsigned(), std::process::id());
        assert_eq!(peer.uid, nix::unistd::geteuid().as_raw());
        for (cgroup, run) in [("/agsh/r1", Some("r1")), ("/agsh-0f/r2/x", Some("r2")), ("/agshx/r", None), ("/", None)]
        {
            peer.cgroup = cgroup.into();
            assert_eq!(peer.sandbox_name(), run);
        }
    }

    #[test]
    fn an_ancestor_that_exits_during_the_walk_does_not_fail_it() {
        let stat = |parent| Stat { parent, ..Stat::read(nix::unistd::getpid().as_raw()).unwrap() };
        // 30 is a child of 20, which exits, and then of 10.
        let mut parents_of_30 = [20, 10].into_iter();
        let read = |pid| match pid {
            30 => Ok(stat(parents_of_30.next().unwrap())),
            10 => Ok(stat(1)),
            _ => Err(Error::new("gone")),
        };
        assert_eq!(ancestors(30, read).unwrap().iter().map(|process| process.pid).collect::<Vec<_>>(), [10]);
        assert!(ancestors(30, |pid| if pid == 30 { Ok(stat(20)) } else { Err(Error::new("hidden")) }).is_err());
    }
}
