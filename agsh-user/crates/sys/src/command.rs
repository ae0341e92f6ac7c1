//! Calls about a program that agsh starts or watches.

use std::os::fd::{AsFd as _, AsRawFd as _, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt as _;
use std::process::Command;

use nix::unistd::{Gid, Uid, seteuid, setgroups, setresgid, setresuid};

use crate::fd;
use crate::process::PidFd;

/// Has the child switch permanently to `uid` and `gid`. This process's real user must be root, and its effective user
/// may be another, which `Command::uid` cannot handle.
pub fn drop_root(command: &mut Command, uid: Uid, gid: Gid) {
    let switch = move || {
        seteuid(Uid::from_raw(0))?;
        setgroups(&[])?;
        setresgid(gid, gid, gid)?;
        Ok(setresuid(uid, uid, uid)?)
    };
    // SAFETY: the closure makes only system calls, and allocates nothing.
    unsafe { command.pre_exec(switch) };
}

/// A copy of the standard error of `process`.
pub fn standard_error(process: &PidFd) -> nix::Result<OwnedFd> {
    // SAFETY: the call returns a new descriptor.
    unsafe { fd::owned(libc::syscall(libc::SYS_pidfd_getfd, process.as_fd().as_raw_fd(), libc::STDERR_FILENO, 0)) }
}

/// A copy of `fd` with the lowest free number from `lowest` on.
pub fn duplicate_from(fd: BorrowedFd<'_>, lowest: RawFd) -> nix::Result<OwnedFd> {
    // SAFETY: the call returns a new descriptor.
    unsafe { fd::owned(libc::fcntl(fd.as_raw_fd(), libc::F_DUPFD_CLOEXEC, lowest).into()) }
}
