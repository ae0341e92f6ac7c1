//! Takes ownership of the descriptors that system calls return.

use std::os::fd::{FromRawFd as _, OwnedFd, RawFd};

use nix::errno::Errno;

/// Takes the result of a system call that returns a descriptor.
///
/// # Safety
///
/// A result that is not negative must be a new descriptor that nothing else owns.
pub(crate) unsafe fn owned(result: libc::c_long) -> nix::Result<OwnedFd> {
    let fd = RawFd::try_from(Errno::result(result)?).map_err(|_| Errno::EBADF)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}
