//! Handles on processes, and giving up privileges.

use std::os::fd::{AsFd, AsRawFd as _, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

use crate::fd;

/// The kernel's `PID_MAX_LIMIT`.
pub const MAX_PID: i32 = 1 << 22;
pub const ANY_END: WaitPidFlag = WaitPidFlag::WEXITED.union(WaitPidFlag::WNOHANG).union(WaitPidFlag::__WALL);

/// A process that cannot be mistaken for a later one with its id. Readable once it has ended.
#[derive(Debug)]
pub struct PidFd(OwnedFd);

impl PidFd {
    pub fn open(pid: Pid) -> nix::Result<Self> {
        // SAFETY: the call returns a new descriptor.
        unsafe { fd::owned(libc::syscall(libc::SYS_pidfd_open, pid.as_raw(), 0)) }.map(Self)
    }

    pub fn signal(&self, signal: Signal) -> nix::Result<()> {
        // SAFETY: the call takes no memory when its third argument is null.
        let result = unsafe { libc::syscall(libc::SYS_pidfd_send_signal, self.0.as_raw_fd(), signal as i32, 0, 0) };
        Errno::result(result).map(drop)
    }

    pub fn has_ended(&self) -> bool {
        poll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
    }
}

impl From<OwnedFd> for PidFd {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl AsFd for PidFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Reaps one child that has ended or stopped, if there is one. Returns its raw status: nix's own
/// wrapper fails, after reaping, for a child that a real-time signal ended.
pub fn reap_any() -> nix::Result<Option<(Pid, libc::c_int)>> {
    let mut status = 0;
    // SAFETY: `status` is an int.
    let pid =
        Errno::result(unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG | libc::WUNTRACED | libc::__WALL) })?;
    Ok((pid != 0).then(|| (Pid::from_raw(pid), status)))
}

/// As a shell gives it: 128 plus the number, for a signal. `None` if the process has only stopped.
pub fn exit_code(status: libc::c_int) -> Option<u8> {
    let code = if libc::WIFSIGNALED(status) { 128 + libc::WTERMSIG(status) } else { libc::WEXITSTATUS(status) };
    u8::try_from(code).ok().filter(|_| !libc::WIFSTOPPED(status))
}

/// A child keeps its id and its group's until it is reaped, so a signal to either reaches no stranger.
pub fn has_child(id: Id<'_>) -> bool {
    waitid(id, ANY_END | WaitPidFlag::WNOWAIT) != Err(Errno::ECHILD)
}

/// Empties the capability bounding set, so that no program can ever bring a capability back.
pub fn drop_bounding_capabilities() -> nix::Result<()> {
    for capability in 0.. {
        // SAFETY: this prctl takes numbers.
        match Errno::result(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability, 0, 0, 0) }) {
            Ok(_) => {}
            Err(Errno::EINVAL) => break,
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Gives up every capability, and every way to get one back.
pub fn drop_capabilities() -> nix::Result<()> {
    const VERSION_3: u32 = 0x2008_0522;
    drop_bounding_capabilities()?;
    // The version and this thread, and then two words for each of the effective, permitted and inheritable sets.
    let mut header = [VERSION_3, 0];
    let sets = [0_u32; 6];
    // SAFETY: both arrays have the size that this version calls for.
    Errno::result(unsafe { libc::syscall(libc::SYS_capset, header.as_mut_ptr(), sets.as_ptr()) }).map(drop)
}

/// The version of Landlock that the kernel offers.
pub fn landlock_abi() -> nix::Result<i32> {
    const ASK_FOR_VERSION: libc::c_uint = 1;
    // SAFETY: with this flag, the call takes no memory and makes no descriptor.
    let version = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0_usize, 0_usize, ASK_FOR_VERSION) };
    i32::try_from(Errno::result(version)?).map_err(|_| Errno::EOVERFLOW)
}
