//! Memory that is shared with a BPF map.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use nix::errno::Errno;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

pub(super) struct Mapping {
    pub start: NonNull<c_void>,
    pub len: usize,
}

impl Mapping {
    pub(crate) fn new(fd: BorrowedFd<'_>, offset: usize, len: usize, protection: ProtFlags) -> nix::Result<Self> {
        let size = NonZeroUsize::new(len).ok_or(Errno::EINVAL)?;
        let offset = libc::off_t::try_from(offset).map_err(|_| Errno::EINVAL)?;
        // SAFETY: a new mapping at an address that the kernel chooses.
        Ok(Self { start: unsafe { mmap(None, size, protection, MapFlags::MAP_SHARED, fd, offset)? }, len })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing borrows from the mapping any more.
        let _ = unsafe { munmap(self.start, self.len) };
    }
}

// SAFETY: the memory is shared with the kernel already, and belongs to no thread.
unsafe impl Send for Mapping {}

/// Lends `fill` the first `len` bytes of a new array that no program has yet. They cannot be reached afterwards.
pub fn fill_array<T>(array: BorrowedFd<'_>, len: usize, fill: impl FnOnce(&mut [u8]) -> T) -> nix::Result<T> {
    let mapping = Mapping::new(array, 0, len, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE)?;
    // SAFETY: the kernel maps all of that length or none, and the slice ends before the mapping.
    Ok(fill(unsafe { std::slice::from_raw_parts_mut(mapping.start.cast().as_ptr(), len) }))
}
