//! Seccomp's user notification: system calls that wait for another thread's answer.
//!
//! libseccomp 2.5 can neither ask for a killable wait nor hand a descriptor to the caller.

use std::os::fd::{AsFd as _, AsRawFd as _, BorrowedFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::unistd::Pid;

use crate::fd;
use crate::seccomp::Filter;

/// `SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP`: caller and listener hand the processor straight to each other.
const SYNC_WAKE_UP: libc::c_ulong = 1;

pub struct Listener(OwnedFd);

/// A system call that is waiting.
pub struct Call {
    id: u64,
    pub thread: Pid,
    pub number: libc::c_long,
    pub arguments: [u64; 6],
}

pub enum Answer {
    /// The kernel makes the call as if it had never stopped, with all its checks.
    Continue,
    /// The call returns zero or this error, and the kernel does nothing.
    Return(nix::Result<()>),
    /// The call returns a copy of this descriptor, with the number that is given or else the lowest free one.
    Descriptor(OwnedFd, Option<RawFd>),
}

impl Listener {
    /// Applies `filter` to this thread and to all that come from it.
    pub fn install(filter: &Filter) -> nix::Result<Self> {
        // Once a call is received, only a fatal signal ends its wait, so no call is done here and then repeated.
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
        // SAFETY: with the first flag, the call returns a new descriptor.
        let listener = unsafe { fd::owned(filter.install_with(flags)?) }?;
        // SAFETY: this ioctl takes a number. Kernels before 6.6 refuse it, and are only slower.
        unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
        Ok(Self(listener))
    }

    /// Waits for a call. `ENOENT` means that its caller was interrupted first.
    pub fn receive(&self) -> nix::Result<Call> {
        // SAFETY: the structure holds only numbers, the kernel wants it zeroed, and the ioctl fills it in.
        let notice = unsafe {
            let mut notice: libc::seccomp_notif = std::mem::zeroed();
            Errno::result(libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut notice))?;
            notice
        };
        let thread = Pid::from_raw(notice.pid.cast_signed());
        Ok(Call { id: notice.id, thread, number: notice.data.nr.into(), arguments: notice.data.args })
    }

    /// Lets the caller go on, unless it was killed meanwhile.
    pub fn answer(&self, call: &Call, answer: Answer) {
        let (result, flags) = match answer {
            Answer::Continue => (Ok(()), libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE),
            Answer::Return(result) => (result, 0),
            Answer::Descriptor(fd, number) => match self.hand_over(call, fd.as_fd(), number) {
                Ok(()) => return,
                failure => (failure, 0),
            },
        };
        let error = result.err().map_or(0, |errno| errno as i32);
        let response = libc::seccomp_notif_resp { id: call.id, val: 0, error: -error, flags: low_half(flags) };
        // SAFETY: the ioctl reads this structure.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const response) };
    }

    fn hand_over(&self, call: &Call, fd: BorrowedFd<'_>, number: Option<RawFd>) -> nix::Result<()> {
        let request = libc::seccomp_notif_addfd {
            id: call.id,
            flags: low_half(libc::SECCOMP_ADDFD_FLAG_SEND | number.map_or(0, |_| libc::SECCOMP_ADDFD_FLAG_SETFD)),
            srcfd: fd.as_raw_fd().cast_unsigned(),
            newfd: number.unwrap_or(0).cast_unsigned(),
            newfd_flags: 0,
        };
        // SAFETY: the ioctl reads this structure.
        Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &raw const request) })
            .map(drop)
    }
}

#[expect(clippy::cast_possible_truncation, reason = "libc declares these 32-bit flags as longs")]
fn low_half(flags: libc::c_ulong) -> u32 {
    flags as u32
}
