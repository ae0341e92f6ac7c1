//! The C library's heap.

/// Returns free pages to the kernel. malloc keeps them otherwise, so a process would stay as large as it ever was.
pub fn trim() {
    // SAFETY: it has no preconditions, and takes malloc's own locks.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
