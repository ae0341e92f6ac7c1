//! System calls for setting up a program that agsh starts, and for reaching its fds.

use std::os::fd::{AsFd as _, AsRawFd as _, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt as _;
use std::process::Command;

use nix::sys::signal::SigSet;
use nix::unistd::{Gid, Uid, seteuid, setgroups, setresgid, setresuid, setsid};

use crate::fd;
use crate::process::PidFd;

/// Makes the child switch permanently to `uid` and `gid`, with no supplementary groups. This process's real user must
/// be root. Its effective user may be another, which `Command::uid` cannot handle.
pub fn drop_root(command: &mut Command, uid: Uid, gid: Gid) {
    let switch = move || {
        seteuid(Uid::from_raw(0))?;
        setgroups(&[])?;
        setresgid(gid, gid, gid)?;
        Ok(setresuid(uid, uid, uid)?)
    };
    // SAFETY: the closure only makes system calls and does not allocate, so it is safe between fork and exec.
    unsafe { command.pre_exec(switch) };
}

/// Makes the child start with no signal blocked. With `is_detached` it also gets a session of its own, and so has no
/// controlling terminal.
pub fn start_fresh(command: &mut Command, is_detached: bool) {
    let prepare = move || {
        if is_detached {
            setsid()?;
        }
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: the closure only makes system calls and does not allocate, so it is safe between fork and exec.
    unsafe { command.pre_exec(prepare) };
}

/// Duplicates the stderr of another process into this one.
pub fn standard_error(process: &PidFd) -> nix::Result<OwnedFd> {
    // SAFETY: `pidfd_getfd` takes no pointer, and on success returns a new fd that nothing else owns.
    unsafe { fd::owned(libc::syscall(libc::SYS_pidfd_getfd, process.as_fd().as_raw_fd(), libc::STDERR_FILENO, 0)) }
}

/// Duplicates `fd` to the lowest free number that is at least `lowest`.
pub fn duplicate_from(fd: BorrowedFd<'_>, lowest: RawFd) -> nix::Result<OwnedFd> {
    // SAFETY: `F_DUPFD_CLOEXEC` takes no pointer, and on success returns a new fd that nothing else owns.
    unsafe { fd::owned(libc::fcntl(fd.as_raw_fd(), libc::F_DUPFD_CLOEXEC, lowest).into()) }
}
