//! Gives back memory that a process has stopped using.

/// Returns free pages to the kernel. malloc keeps them otherwise, so a process would stay as large as it ever was.
pub fn trim_heap() {
    // SAFETY: it has no preconditions, and takes malloc's own locks.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Has all threads share one heap, since malloc holds on to the end of any other. Call it before there is a second.
pub fn share_heap() {
    // SAFETY: it has no preconditions.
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
