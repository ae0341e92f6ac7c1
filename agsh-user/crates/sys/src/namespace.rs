//! Creates a user and mount namespace in which a process keeps its uid and gid, and can mount without being root.

use std::ffi::CStr;

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::Mode;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Uid, fork, getegid, geteuid, setfsuid, write};

use crate::mount;

const NONE: Option<&CStr> = None;

/// The id maps that map this process's effective user and group to themselves. No other id may be mapped, even when
/// root creates the namespace: the user owns it, and so can join it from outside with every capability over its ids.
pub struct OwnIds {
    uid_map: String,
    gid_map: String,
}

impl OwnIds {
    pub fn now() -> Self {
        Self { uid_map: format!("{0} {0} 1", geteuid()), gid_map: format!("{0} {0} 1", getegid()) }
    }

    /// Moves this process, which must have one thread, into new user and mount namespaces. It has every capability
    /// there, and no mount propagates in or out. This does not allocate, so it can be called after a fork.
    pub fn enter(&self) -> nix::Result<()> {
        unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS)?;
        for (file, text) in [
            (c"/proc/self/setgroups", "deny"),
            (c"/proc/self/gid_map", &self.gid_map),
            (c"/proc/self/uid_map", &self.uid_map),
        ] {
            write(open(file, OFlag::O_WRONLY | OFlag::O_CLOEXEC, Mode::empty())?, text.as_bytes())?;
        }
        mount(NONE, c"/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)
    }

    /// Tests [`Self::enter`] and some mounts in a forked child. Some hosts, such as Ubuntu 24.04, create the namespace
    /// and then deny its use, and a process cannot leave a user namespace once it has entered it.
    pub fn probe(&self) -> nix::Result<()> {
        // SAFETY: other threads may hold locks at the fork, so the child only makes system calls, and never returns.
        match unsafe { fork() }? {
            ForkResult::Child => {
                let errno = self.enter_and_mount().err().map_or(0, |errno| errno as i32);
                // SAFETY: `_exit` has no preconditions. It skips the exit handlers, which belong to the parent.
                unsafe { libc::_exit(errno) }
            }
            ForkResult::Parent { child } => loop {
                match waitpid(child, None) {
                    Err(Errno::EINTR) => {}
                    Ok(WaitStatus::Exited(_, 0)) => return Ok(()),
                    Ok(WaitStatus::Exited(_, errno)) => return Err(Errno::from_raw(errno)),
                    // A signal means that a seccomp filter killed the child.
                    Ok(_) => return Err(Errno::EPERM),
                    Err(errno) => return Err(errno),
                }
            },
        }
    }

    fn enter_and_mount(&self) -> nix::Result<()> {
        // The id map files of a non-dumpable process belong to root, so any other user must become dumpable to write
        // them. `setfsuid` with an invalid id only returns the current one.
        if !setfsuid(Uid::from_raw(u32::MAX)).is_root() {
            nix::sys::prctl::set_dumpable(true)?;
        }
        self.enter()?;
        mount(Some(c"agsh"), c"/proc", Some(c"tmpfs"), MsFlags::empty(), NONE)?;
        let proc = open(c"/proc", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())?;
        mount::restrict(&mount::copy(&proc)?, libc::MOUNT_ATTR_RDONLY)
    }
}
