//! A user and mount namespace in which a process keeps its own ids, and may mount without being root.

use crate::mount;
use std::ffi::CStr;

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::Mode;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Uid, fork, getegid, geteuid, setfsuid, write};

const NONE: Option<&CStr> = None;

/// Maps this process's effective user and group to themselves. No other id may be mapped, even by root: the user owns
/// the namespace, and so can join it from outside with every capability over the ids in it.
pub struct OwnIds {
    uid_map: String,
    gid_map: String,
}

impl OwnIds {
    pub fn now() -> Self {
        Self { uid_map: format!("{0} {0} 1", geteuid()), gid_map: format!("{0} {0} 1", getegid()) }
    }

    /// Moves this process, which must have one thread, into new namespaces. It has every capability there, and no mount
    /// propagates in or out. This allocates nothing.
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

    /// Tries [`Self::enter`] and a mount in a child. Some hosts, such as Ubuntu 24.04, make the namespace and
    /// then refuse its use, and no process can leave a user namespace again.
    pub fn probe(&self) -> nix::Result<()> {
        // SAFETY: other threads may hold locks, so the child makes only system calls, and never returns.
        match unsafe { fork() }? {
            ForkResult::Child => {
                let errno = self.rehearse().err().map_or(0, |errno| errno as i32);
                // SAFETY: this ends the child without running the parent's exit handlers.
                unsafe { libc::_exit(errno) }
            }
            ForkResult::Parent { child } => loop {
                match waitpid(child, None) {
                    Err(Errno::EINTR) => {}
                    Ok(WaitStatus::Exited(_, 0)) => return Ok(()),
                    Ok(WaitStatus::Exited(_, errno)) => return Err(Errno::from_raw(errno)),
                    // A seccomp filter has killed it.
                    Ok(_) => return Err(Errno::EPERM),
                    Err(errno) => return Err(errno),
                }
            },
        }
    }

    fn rehearse(&self) -> nix::Result<()> {
        // The maps of a process that is not dumpable belong to root. An invalid id only asks for the present one.
        if !setfsuid(Uid::from_raw(u32::MAX)).is_root() {
            nix::sys::prctl::set_dumpable(true)?;
        }
        self.enter()?;
        mount(Some(c"agsh"), c"/proc", Some(c"tmpfs"), MsFlags::empty(), NONE)?;
        let proc = open(c"/proc", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())?;
        mount::restrict(&mount::copy(&proc)?, libc::MOUNT_ATTR_RDONLY)
    }
}
