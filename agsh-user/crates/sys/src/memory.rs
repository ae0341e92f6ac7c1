//! Returns unused memory to the kernel.

/// Returns free heap pages to the kernel. Otherwise malloc keeps them, and the process stays at its peak size.
pub fn trim_heap() {
    // SAFETY: `malloc_trim` releases only free memory, and takes malloc's locks, so other threads may be allocating.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Makes all threads use malloc's main arena, because the free space at the top of any other arena is not trimmed. Call
/// this before starting a second thread.
pub fn share_heap() {
    // SAFETY: `mallopt` takes only integers, and changes no existing allocation.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}
