//! Reads a BPF ring buffer without consuming it.
//!
//! aya's reader frees each record as it is read. This one frees them only when told to, which is once
//! they are in the log, so a service that dies in between finds them again.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use nix::errno::Errno;
use nix::sys::mman::ProtFlags;
use nix::unistd::{SysconfVar, sysconf};

use crate::mapping::Mapping;

const HEADER_BYTES: usize = 8;
const BUSY: u32 = 1 << 31;
const DISCARDED: u32 = 1 << 30;

impl Mapping {
    /// Each of the ring's two mappings starts with a position.
    fn position(&self) -> &AtomicU64 {
        // SAFETY: the mapping is aligned to a page, and the kernel uses this word atomically.
        unsafe { self.start.cast().as_ref() }
    }
}

pub struct Ring {
    fd: OwnedFd,
    consumer: Mapping,
    /// A page with the position, and then the data twice over, so that no record wraps around.
    producer: Mapping,
    page: usize,
    size: usize,
}

impl Ring {
    pub fn new(fd: OwnedFd, size: usize) -> nix::Result<Self> {
        let page = sysconf(SysconfVar::PAGE_SIZE)?.and_then(|page| usize::try_from(page).ok()).ok_or(Errno::EINVAL)?;
        let consumer = Mapping::new(fd.as_fd(), 0, page, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE)?;
        let producer = Mapping::new(fd.as_fd(), page, page + 2 * size, ProtFlags::PROT_READ)?;
        Ok(Self { fd, consumer, producer, page, size })
    }

    /// Where the oldest record that has not been freed starts.
    pub fn start(&self) -> u64 {
        self.consumer.position().load(Ordering::Acquire)
    }

    /// Where the next record will start.
    pub fn end(&self) -> u64 {
        self.producer.position().load(Ordering::Acquire)
    }

    /// Shows `visit` each finished record from [`Self::start`] on, with the position just past it, until
    /// it returns false. Returns the position reached.
    pub fn read(&mut self, mut visit: impl FnMut(u64, &[u8]) -> bool) -> u64 {
        let (mut position, end) = (self.start(), self.end());
        while position < end {
            let offset = usize::try_from(position % self.size as u64).unwrap_or_default();
            // SAFETY: the offset lies in the first copy of the data, and records are aligned to 8 bytes.
            let (header, word) = unsafe {
                let header = self.producer.start.byte_add(self.page + offset);
                (header, header.cast::<AtomicU32>().as_ref().load(Ordering::Acquire))
            };
            if word & BUSY != 0 {
                break;
            }
            let len = ((word & !DISCARDED) as usize).min(self.size - HEADER_BYTES);
            position += (HEADER_BYTES + len).next_multiple_of(8) as u64;
            // SAFETY: the record ends within the second copy. The kernel has finished it, and leaves it
            // alone until `free`, which cannot be called while `self` is borrowed.
            let record = unsafe { std::slice::from_raw_parts(header.byte_add(HEADER_BYTES).cast().as_ptr(), len) };
            if word & DISCARDED == 0 && !visit(position, record) {
                break;
            }
        }
        position
    }

    /// Gives everything before `position`, which [`Self::read`] returned, back to the kernel.
    pub fn free(&mut self, position: u64) {
        self.consumer.position().store(position, Ordering::SeqCst);
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
