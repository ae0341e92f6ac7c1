//! Shared memory mappings of BPF maps.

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
        // SAFETY: the kernel chooses an unused address, so no existing memory is affected.
        Ok(Self { start: unsafe { mmap(None, size, protection, MapFlags::MAP_SHARED, fd, offset)? }, len })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `self` owns exactly this range, and no reference into it outlives `self`.
        let _ = unsafe { munmap(self.start, self.len) };
    }
}

// SAFETY: a mapping belongs to the process and not to a thread, so any thread may use and unmap it.
unsafe impl Send for Mapping {}

/// Maps the first `len` bytes of a BPF array, passes them to `fill`, and unmaps them. The array must be new, so that no
/// BPF program accesses it meanwhile.
pub fn fill_array<T>(array: BorrowedFd<'_>, len: usize, fill: impl FnOnce(&mut [u8]) -> T) -> nix::Result<T> {
    let mapping = Mapping::new(array, 0, len, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE)?;
    // SAFETY: `mmap` succeeded, so all `len` bytes are mapped and writable. `fill` cannot keep the slice, and the
    // mapping is dropped only after it returns.
    Ok(fill(unsafe { std::slice::from_raw_parts_mut(mapping.start.cast().as_ptr(), len) }))
}
