//! Seccomp user notification, which suspends a system call until a listener in another thread responds to it.
//!
//! libseccomp 2.5 can neither request a killable wait nor pass an fd to the suspended process.

use std::os::fd::{AsFd as _, AsRawFd as _, BorrowedFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::unistd::Pid;

use crate::fd;
use crate::seccomp::Filter;

/// `SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP` makes the calling thread and the listener switch directly on one CPU.
const SYNC_WAKE_UP: libc::c_ulong = 1;

pub struct Listener(OwnedFd);

/// A system call that is suspended until the listener responds.
#[derive(Clone, Copy)]
pub struct Call {
    id: u64,
    pub thread: Pid,
    pub number: libc::c_long,
    pub arguments: [u64; 6],
}

pub enum Answer {
    /// The kernel executes the call normally, with all of its checks.
    Continue,
    /// The kernel does not execute the call, and returns zero or this errno.
    Return(nix::Result<()>),
    /// The call returns a duplicate of this fd, with the given number or else the lowest free one.
    Descriptor(OwnedFd, Option<RawFd>),
}

impl Listener {
    /// Installs `filter` on this thread and on the threads and processes that it later creates, and returns the
    /// listener.
    pub fn install(filter: &Filter) -> nix::Result<Self> {
        // With the second flag, only a fatal signal interrupts a call that the listener has received. Otherwise a call
        // that the listener has already performed could be restarted, and so be performed twice.
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
        // SAFETY: with `SECCOMP_FILTER_FLAG_NEW_LISTENER`, the result is a new fd that nothing else owns.
        let listener = unsafe { fd::owned(filter.install_with(flags)?) }?;
        // SAFETY: this ioctl takes an integer and no pointer. Kernels before 6.6 reject it, which only costs speed.
        unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
        Ok(Self(listener))
    }

    /// Waits for the next suspended call. `ENOENT` means that the call was interrupted before it could be received.
    pub fn receive(&self) -> nix::Result<Call> {
        // SAFETY: `seccomp_notif` holds only integers, so zero is valid, and the kernel requires it to be zeroed. The
        // ioctl writes exactly one such structure.
        let notification = unsafe {
            let mut notification: libc::seccomp_notif = std::mem::zeroed();
            Errno::result(libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut notification))?;
            notification
        };
        let thread = Pid::from_raw(notification.pid.cast_signed());
        Ok(Call { id: notification.id, thread, number: notification.data.nr.into(), arguments: notification.data.args })
    }

    /// Whether the call still waits, and so its thread's id has not been reused.
    pub fn is_waiting(&self, call: &Call) -> bool {
        // SAFETY: the ioctl reads one `u64`, which is the type of the id.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &raw const call.id) == 0 }
    }

    /// Responds to a call and resumes its thread. This does nothing if the thread was killed in the meantime.
    pub fn answer(&self, call: &Call, answer: Answer) {
        let (result, flags) = match answer {
            Answer::Continue => (Ok(()), libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE),
            Answer::Return(result) => (result, 0),
            Answer::Descriptor(fd, number) => match self.add_fd(call, fd.as_fd(), number) {
                Ok(()) => return,
                failure => (failure, 0),
            },
        };
        let error = result.err().map_or(0, |errno| errno as i32);
        let response = libc::seccomp_notif_resp { id: call.id, val: 0, error: -error, flags: low_half(flags) };
        // SAFETY: the ioctl reads one `seccomp_notif_resp`, which is the type of `response`.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const response) };
    }

    fn add_fd(&self, call: &Call, fd: BorrowedFd<'_>, number: Option<RawFd>) -> nix::Result<()> {
        let request = libc::seccomp_notif_addfd {
            id: call.id,
            flags: low_half(libc::SECCOMP_ADDFD_FLAG_SEND | number.map_or(0, |_| libc::SECCOMP_ADDFD_FLAG_SETFD)),
            srcfd: fd.as_raw_fd().cast_unsigned(),
            newfd: number.unwrap_or(0).cast_unsigned(),
            newfd_flags: 0,
        };
        // SAFETY: the ioctl reads one `seccomp_notif_addfd`, which is the type of `request`.
        Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &raw const request) })
            .map(drop)
    }
}

#[expect(clippy::cast_possible_truncation, reason = "libc declares these 32-bit flags as longs")]
fn low_half(flags: libc::c_ulong) -> u32 {
    flags as u32
}
