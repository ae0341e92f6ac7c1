//! What aya cannot do, or only while it keeps every program in memory.

use std::os::fd::{AsRawFd as _, BorrowedFd, OwnedFd};

use nix::errno::Errno;

/// Creates a hash of maps, keyed by a `u64`, whose values are shaped like `template`.
///
/// aya would derive the template from the object's BTF, and 6.1 then refuses every inner map made
/// without that BTF.
pub fn create_hash_of_maps(template: BorrowedFd<'_>, max_entries: u32) -> nix::Result<OwnedFd> {
    const BPF_MAP_CREATE: libc::c_int = 0;
    const BPF_MAP_TYPE_HASH_OF_MAPS: u32 = 13;
    const BPF_F_NO_PREALLOC: u32 = 1;
    let (key_size, value_size, template) = (8, 4, template.as_raw_fd().cast_unsigned());
    let attributes = [BPF_MAP_TYPE_HASH_OF_MAPS, key_size, value_size, max_entries, BPF_F_NO_PREALLOC, template];
    // SAFETY: `attributes` is a prefix of `union bpf_attr`, and the call returns a new descriptor.
    unsafe { super::owned(libc::syscall(libc::SYS_bpf, BPF_MAP_CREATE, attributes.as_ptr(), size_of_val(&attributes))) }
}

/// Has a socket filter program judge each packet for `socket`.
pub fn attach_filter(socket: BorrowedFd<'_>, program: BorrowedFd<'_>) -> nix::Result<()> {
    let program = program.as_raw_fd();
    // SAFETY: the option's value is one descriptor, of four bytes.
    let result = unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_ATTACH_BPF, (&raw const program).cast(), 4)
    };
    Errno::result(result).map(drop)
}
