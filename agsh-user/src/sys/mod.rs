//! The system calls that no safe crate wraps as agsh needs them. All unsafe code outside the kernel is here.
#![expect(unsafe_code, reason = "this module is the fence around it")]

pub mod activation;
pub mod attempts;
pub mod attributes;
pub mod bpf;
pub mod command;
pub mod keeper;
pub mod lease;
#[cfg(all(test, fuzzing))]
pub mod libfuzzer;
pub mod mapping;
pub mod memory;
pub mod mount;
pub mod namespace;
pub mod notify;
pub mod process;
pub mod ring;
pub mod seccomp;
pub mod socket;
pub mod spawn;
pub mod terminal;
pub mod wipe;

use std::os::fd::{FromRawFd as _, OwnedFd, RawFd};

use nix::errno::Errno;

/// Takes the result of a system call that returns a descriptor.
///
/// # Safety
///
/// A result that is not negative must be a new descriptor that nothing else owns.
unsafe fn owned(result: libc::c_long) -> nix::Result<OwnedFd> {
    let fd = RawFd::try_from(Errno::result(result)?).map_err(|_| Errno::EBADF)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}
