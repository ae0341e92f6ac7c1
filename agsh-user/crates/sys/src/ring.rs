//! Reads a BPF ring buffer without consuming it.
//!
//! aya's reader frees each record as it is read. This reader frees records only on request, which the enforcer makes
//! once they are in the log. So if a service crashes in between, its successor reads the same records again.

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
    /// Returns the consumer or producer position, which is the first word of the respective mapping.
    fn position(&self) -> &AtomicU64 {
        // SAFETY: the mapping is page-aligned and outlives the reference, and the kernel accesses this word atomically.
        unsafe { self.start.cast().as_ref() }
    }
}

pub struct Ring {
    fd: OwnedFd,
    consumer: Mapping,
    /// One page with the producer position, followed by the data mapped twice so that no record wraps around.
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

    /// Returns the position of the oldest record that has not been freed.
    pub fn start(&self) -> u64 {
        self.consumer.position().load(Ordering::Acquire)
    }

    /// Returns the position at which the kernel will write the next record.
    pub fn end(&self) -> u64 {
        self.producer.position().load(Ordering::Acquire)
    }

    /// Calls `visit` with the end position and the content of each committed record from [`Self::start`] on, until it
    /// returns false. Returns the position after the last record that was read.
    pub fn read(&mut self, mut visit: impl FnMut(u64, &[u8]) -> bool) -> u64 {
        let mut position = self.start();
        let end = self.end();
        while position < end {
            let offset = usize::try_from(position % self.size as u64).unwrap_or_default();
            // SAFETY: `offset` is less than `size`, so the header lies in the first copy of the data. Records are
            // aligned to 8 bytes, and the kernel updates this word atomically.
            let (header, word) = unsafe {
                let header = self.producer.start.byte_add(self.page + offset);
                (header, header.cast::<AtomicU32>().as_ref().load(Ordering::Acquire))
            };
            if word & BUSY != 0 {
                break;
            }
            let len = ((word & !DISCARDED) as usize).min(self.size - HEADER_BYTES);
            position += (HEADER_BYTES + len).next_multiple_of(8) as u64;
            // SAFETY: `len` is capped, so the record ends within the second copy of the data. The kernel has committed
            // it and does not reuse it before `free`, which cannot be called while `self` is borrowed.
            let record = unsafe { std::slice::from_raw_parts(header.byte_add(HEADER_BYTES).cast().as_ptr(), len) };
            if word & DISCARDED == 0 && !visit(position, record) {
                break;
            }
        }
        position
    }

    /// Lets the kernel reuse the space of all records before `position`, which must come from [`Self::read`].
    pub fn free(&mut self, position: u64) {
        self.consumer.position().store(position, Ordering::SeqCst);
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
