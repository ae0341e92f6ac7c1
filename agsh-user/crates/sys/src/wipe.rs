//! An allocator that zeroes memory when it is freed, for the processes that handle secrets.
//!
//! A secret is copied into the buffers of the gRPC, HTTP and TLS libraries, which a wrapper type of ours could not
//! wipe.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, Ordering};

static WIPING: AtomicBool = AtomicBool::new(false);

/// The global allocator of each binary that can hold a secret.
pub struct WipeOnFree;

/// Turns on wiping for the rest of the process's life. It is off by default, because most commands handle no secret.
pub fn start() {
    WIPING.store(true, Ordering::Relaxed);
}

// SAFETY: every block is allocated by `System` and returned to it with the layout that it was allocated with.
unsafe impl GlobalAlloc for WipeOnFree {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `GlobalAlloc` requires a layout of non-zero size, which is all that `System.alloc` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `GlobalAlloc` requires a layout of non-zero size, which is all that `System.alloc_zeroed` needs.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: `GlobalAlloc` requires that `block` came from this allocator, and so from `System`, with this layout
        // and is no longer in use. So its `layout.size()` bytes may be overwritten and freed.
        unsafe {
            if WIPING.load(Ordering::Relaxed) {
                libc::explicit_bzero(block.cast(), layout.size());
            }
            System.dealloc(block, layout);
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: `GlobalAlloc` requires that `block` is live with this layout, and that `size` is non-zero and forms a
        // valid layout with the same alignment. The new block is distinct, and the copy fits in both.
        unsafe {
            if !WIPING.load(Ordering::Relaxed) {
                return System.realloc(block, layout, size);
            }
            // `System.realloc` could move the block and free the old one without wiping it.
            let moved = System.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, layout.size().min(size));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}
