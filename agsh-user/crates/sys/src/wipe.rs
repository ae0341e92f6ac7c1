//! Wipes memory as it is freed, in the processes that handle secrets.
//!
//! A secret passes through the buffers of the gRPC, HTTP and TLS libraries, which no type of ours can reach.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, Ordering};

static WIPING: AtomicBool = AtomicBool::new(false);

/// The global allocator of each binary that can hold a secret.
pub struct WipeOnFree;

/// Has [`WipeOnFree`] wipe each block for the rest of this process's life. Most commands hold no secret, and save the time.
pub fn start() {
    WIPING.store(true, Ordering::Relaxed);
}

// SAFETY: every block comes from `System` and returns to it, with the layout that it was made for.
unsafe impl GlobalAlloc for WipeOnFree {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller gives up a block of this layout.
        unsafe {
            if WIPING.load(Ordering::Relaxed) {
                libc::explicit_bzero(block.cast(), layout.size());
            }
            System.dealloc(block, layout);
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller promises a block of this layout, and a size that makes a valid one.
        unsafe {
            if !WIPING.load(Ordering::Relaxed) {
                return System.realloc(block, layout, size);
            }
            // The system's own could move the block and leave the old one as it was.
            let moved = System.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, layout.size().min(size));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}
