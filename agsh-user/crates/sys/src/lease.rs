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

/// Returns whether some process has `file` open for writing. It holds a lease for a moment, which needs no blocked
/// signal: if a writer comes just then, the kernel sends SIGURG, which is ignored by default.
pub fn has_writer(file: BorrowedFd<'_>) -> nix::Result<bool> {
    const F_SETSIG: libc::c_int = 10;
    // SAFETY: `F_SETSIG` takes only integers, so no memory is accessed.
    Errno::result(unsafe { libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG) })?;
    match set(file, Lease::Read) {
        Ok(()) => set(file, Lease::None).map(|()| false),
        Err(Errno::EAGAIN) => Ok(true),
        Err(errno) => Err(errno),
    }
}
