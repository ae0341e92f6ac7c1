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

/// Unmaps the program's code and constants. Each page comes back when it is next used, so the process no longer holds
/// those that only its start needed, and the kernel takes them first when memory is short.
pub fn release_code() {
    unsafe extern "C" {
        static __executable_start: u8;
        static etext: u8;
    }
    let (start, end) = (&raw const __executable_start, &raw const etext);
    // SAFETY: the linker puts only read-only parts of the file between the two, and those read the same again.
    unsafe { libc::madvise(start.cast_mut().cast(), end.addr() - start.addr(), libc::MADV_DONTNEED) };
}
