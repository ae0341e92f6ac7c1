//! File leases. A lease tells a file's owner whether other programs have the file open, and blocks those that open it.
//!
//! The kernel sends SIGIO to the holder when another program starts to wait, so that signal must be blocked.

use std::os::fd::{AsRawFd as _, BorrowedFd};

use nix::errno::Errno;

#[derive(Clone, Copy)]
#[repr(i32)]
pub enum Lease {
    /// No process has the file open for writing.
    Read = libc::F_RDLCK,
    /// No other fd is open on the file.
    Write = libc::F_WRLCK,
    None = libc::F_UNLCK,
}

/// Takes or releases a lease. Fails with `EAGAIN` if the file is open in a way that conflicts with it.
pub fn set(file: BorrowedFd<'_>, lease: Lease) -> nix::Result<()> {
    // SAFETY: `F_SETLEASE` takes only integers, so no memory is accessed.
    Errno::result(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, lease as i32) }).map(drop)
}

/// Returns whether `file` still has this lease, and no other program is waiting to break it.
pub fn is_intact(file: BorrowedFd<'_>, lease: Lease) -> bool {
    // SAFETY: `F_GETLEASE` takes no argument, so no memory is accessed.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GETLEASE) == lease as i32 }
}
