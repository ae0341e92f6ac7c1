//! Reads the arguments of a system call that the seccomp filter has stopped, from the calling process's memory.

use std::ffi::OsString;
use std::io::IoSliceMut;
use std::os::unix::ffi::OsStringExt as _;
use std::path::PathBuf;

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

/// The size of a memory page, which is also the kernel's limit on a path (`PATH_MAX`).
const PAGE_BYTES: usize = 4096;

pub(crate) fn read_path(thread: Pid, address: u64) -> Option<PathBuf> {
    read_string(thread, address).filter(|path| path.len() < PAGE_BYTES).map(PathBuf::from)
}

/// Reads up to `limit` strings of a list that ends with a null pointer, such as `argv`.
pub(crate) fn read_strings(thread: Pid, list: u64, limit: usize) -> Vec<OsString> {
    let read_item = |index: usize| {
        let mut pointer = [0; size_of::<u64>()];
        let remote =
            RemoteIoVec { base: usize::try_from(list).ok()?.checked_add(index * pointer.len())?, len: pointer.len() };
        process_vm_readv(thread, &mut [IoSliceMut::new(&mut pointer)], &[remote]).ok()?;
        read_string(thread, u64::from_ne_bytes(pointer))
    };
    (0..limit).map_while(read_item).collect()
}

/// Reads a string up to its NUL, or else its first [`PAGE_BYTES`] bytes.
fn read_string(thread: Pid, address: u64) -> Option<OsString> {
    let address = usize::try_from(address).ok()?;
    let mut buffer = [0; PAGE_BYTES];
    let mut filled = 0;
    // The next page may be unmapped, so it is read only if the path continues into it.
    for end in [PAGE_BYTES - address % PAGE_BYTES, PAGE_BYTES] {
        let remote = RemoteIoVec { base: address.checked_add(filled)?, len: end - filled };
        filled += process_vm_readv(thread, &mut [IoSliceMut::new(&mut buffer[filled..end])], &[remote]).ok()?;
        if let Some(len) = buffer[..filled].iter().position(|&byte| byte == 0) {
            return Some(OsString::from_vec(buffer[..len].into()));
        }
    }
    Some(OsString::from_vec(buffer[..filled].into())).filter(|_| filled == PAGE_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_own(bytes: &[u8]) -> Option<PathBuf> {
        read_path(Pid::this(), bytes.as_ptr().addr() as u64)
    }

    #[test]
    fn a_path_is_read_across_pages_up_to_the_kernels_limit() {
        let mut memory = vec![b'a'; 4 * PAGE_BYTES];
        let start = PAGE_BYTES - memory.as_ptr().addr() % PAGE_BYTES + PAGE_BYTES - 3;
        memory[start + PAGE_BYTES] = 0;
        assert_eq!(read_own(&memory[start..]), None);
        assert_eq!(read_own(&memory[start + 1..]).unwrap().as_os_str().len(), PAGE_BYTES - 1);
        assert_eq!(read_path(Pid::this(), 0), None);
    }
}
