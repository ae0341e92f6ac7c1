//! Leases, with which the owner of a file learns whether other programs have it open, and delays those that open it.
//!
//! The kernel sends SIGIO to the holder when a program starts to wait, so that signal must be blocked.

use std::os::fd::{AsRawFd as _, BorrowedFd};

use nix::errno::Errno;

#[derive(Clone, Copy)]
#[repr(i32)]
pub enum Lease {
    /// Nobody has the file open for writing.
    Read = libc::F_RDLCK,
    /// Nobody else has the file open at all.
    Write = libc::F_WRLCK,
    None = libc::F_UNLCK,
}

/// Fails with `EAGAIN` if the file is open in a way that the lease excludes.
pub fn set(file: BorrowedFd<'_>, lease: Lease) -> nix::Result<()> {
    // SAFETY: the call takes no pointer.
    Errno::result(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, lease as i32) }).map(drop)
}

/// Whether `file` has this lease, and no program waits for it.
pub fn is_intact(file: BorrowedFd<'_>, lease: Lease) -> bool {
    // SAFETY: the call takes no pointer.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GETLEASE) == lease as i32 }
}
