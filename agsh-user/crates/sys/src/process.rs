//! Pidfds, reaping of children, and dropping of capabilities.

use std::os::fd::{AsFd, AsRawFd as _, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

use crate::fd;

/// The kernel's `PID_MAX_LIMIT`.
pub const MAX_PID: i32 = 1 << 22;
/// The `waitid` flags that match any kind of child that has exited, without blocking.
pub const ANY_EXIT: WaitPidFlag = WaitPidFlag::WEXITED.union(WaitPidFlag::WNOHANG).union(WaitPidFlag::__WALL);

/// A pidfd, which keeps referring to the same process even if its pid is reused. It is readable once the process exits.
#[derive(Debug)]
pub struct PidFd(OwnedFd);

impl PidFd {
    pub fn open(pid: Pid) -> nix::Result<Self> {
        // SAFETY: `pidfd_open` takes no pointer, and on success returns a new fd that nothing else owns.
        unsafe { fd::owned(libc::syscall(libc::SYS_pidfd_open, pid.as_raw(), 0)) }.map(Self)
    }

    pub fn signal(&self, signal: Signal) -> nix::Result<()> {
        // SAFETY: the only pointer argument, `info`, is null, so no memory is accessed.
        let result = unsafe { libc::syscall(libc::SYS_pidfd_send_signal, self.0.as_raw_fd(), signal as i32, 0, 0) };
        Errno::result(result).map(drop)
    }

    /// Returns the process's id in the PID namespace of `/proc`, or `None` once it has been reaped.
    pub fn pid(&self) -> Option<u32> {
        let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", self.0.as_raw_fd())).ok()?;
        info.lines().find_map(|line| line.strip_prefix("Pid:"))?.trim().parse().ok()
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

/// Reaps one child that has exited, or reports one that has stopped, without blocking. Returns the raw wait status,
/// because nix's wrapper reaps and then fails for a child that a real-time signal killed.
pub fn reap_any() -> nix::Result<Option<(Pid, libc::c_int)>> {
    let mut status = 0;
    // SAFETY: the kernel writes one `c_int`, and `status` is a live `c_int`.
    let pid =
        Errno::result(unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG | libc::WUNTRACED | libc::__WALL) })?;
    Ok((pid != 0).then(|| (Pid::from_raw(pid), status)))
}

/// Converts a wait status to an exit code as a shell does, with 128 plus the signal's number for a killed process.
/// Returns `None` if the process has only stopped.
pub fn exit_code(status: libc::c_int) -> Option<u8> {
    if libc::WIFSTOPPED(status) {
        return None;
    }
    let code = if libc::WIFSIGNALED(status) { 128 + libc::WTERMSIG(status) } else { libc::WEXITSTATUS(status) };
    u8::try_from(code).ok()
}

/// Returns whether this process has an unreaped child with this pid or in this process group. Until the child is
/// reaped, the kernel cannot reuse either id, so a signal to it cannot reach an unrelated process.
pub fn has_child(id: Id<'_>) -> bool {
    waitid(id, ANY_EXIT | WaitPidFlag::WNOWAIT) != Err(Errno::ECHILD)
}

/// Empties the capability bounding set, so that no later `execve` can gain a capability.
pub fn drop_bounding_capabilities() -> nix::Result<()> {
    for capability in 0.. {
        // SAFETY: `PR_CAPBSET_DROP` takes only integers, so no memory is accessed.
        match Errno::result(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability, 0, 0, 0) }) {
            Ok(_) => {}
            Err(Errno::EINVAL) => break,
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Empties this thread's bounding, effective, permitted and inheritable capability sets.
pub fn drop_capabilities() -> nix::Result<()> {
    const VERSION_3: u32 = 0x2008_0522;
    drop_bounding_capabilities()?;
    // The header holds the ABI version and the pid, where 0 means this thread. The data holds two words for each of the
    // effective, permitted and inheritable sets.
    let mut header = [VERSION_3, 0];
    let sets = [0_u32; 6];
    // SAFETY: both arrays have the size that version 3 of the ABI requires, and the header is writable.
    Errno::result(unsafe { libc::syscall(libc::SYS_capset, header.as_mut_ptr(), sets.as_ptr()) }).map(drop)
}

/// Returns the highest Landlock ABI version that the kernel supports.
pub fn landlock_abi() -> nix::Result<i32> {
    const ASK_FOR_VERSION: libc::c_uint = 1;
    // SAFETY: with this flag and a null pointer, the call accesses no memory and returns a version instead of an fd.
    let version = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0_usize, 0_usize, ASK_FOR_VERSION) };
    i32::try_from(Errno::result(version)?).map_err(|_| Errno::EOVERFLOW)
}

/// Returns the hard `RLIMIT_LOCKS` of a process, after which it sets both of those limits to `new`, if that is given.
pub fn swap_lock_limit(process: Pid, new: Option<u64>) -> nix::Result<u64> {
    let new = new.map(|limit| libc::rlimit { rlim_cur: limit, rlim_max: limit });
    let new = new.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
    let mut old = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: each pointer is null or to a live `rlimit`, and only the second is written.
    Errno::result(unsafe { libc::prlimit(process.as_raw(), libc::RLIMIT_LOCKS, new, &raw mut old) })?;
    Ok(old.rlim_max)
}
