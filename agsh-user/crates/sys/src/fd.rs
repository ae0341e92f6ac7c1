//! Takes ownership of the descriptors that system calls return.

use std::os::fd::{FromRawFd as _, OwnedFd, RawFd};

use nix::errno::Errno;

/// Converts the return value of a system call that creates an fd to an [`OwnedFd`] or an errno.
///
/// # Safety
///
/// If `result` is not negative, it must be an open fd that nothing else owns.
pub(crate) unsafe fn owned(result: libc::c_long) -> nix::Result<OwnedFd> {
    let fd = RawFd::try_from(Errno::result(result)?).map_err(|_| Errno::EBADF)?;
    // SAFETY: negative results were returned as errors above, so by this function's contract `fd` is open and unowned.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}
