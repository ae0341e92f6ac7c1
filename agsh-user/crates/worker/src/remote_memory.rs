//! Reads the arguments of a system call that the seccomp filter has stopped, from the calling process's memory.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::IoSliceMut;
use std::os::unix::ffi::OsStringExt as _;
use std::path::PathBuf;

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

/// The size of a memory page, which is also the kernel's limit on a path (`PATH_MAX`).
const PAGE_BYTES: usize = 4096;
const POINTER_BYTES: usize = size_of::<u64>();
/// The kernel starts no program with more than this in its arguments and variables.
const MAX_BYTES: usize = 6 << 20;

pub(crate) fn read_path(thread: Pid, address: u64) -> Option<PathBuf> {
    // This is read for each file that a program creates or removes, and most paths are short.
    let mut start = [0; 256];
    let remote = RemoteIoVec { base: address.try_into().ok()?, len: start.len() };
    let len = process_vm_readv(thread, &mut [IoSliceMut::new(&mut start)], &[remote]).unwrap_or(0);
    if let Some(end) = memchr::memchr(0, &start[..len]) {
        return Some(OsString::from_vec(start[..end].into()).into());
    }
    let path = Memory::of(thread).start_of_string(address, PAGE_BYTES).filter(|path| path.len() < PAGE_BYTES)?;
    Some(OsString::from_vec(path).into())
}

/// Reads up to `limit` strings of a list that ends with a null pointer, such as `argv`, each cut to [`PAGE_BYTES`].
pub(crate) fn read_strings(thread: Pid, list: u64, limit: usize) -> Vec<OsString> {
    let mut memory = Memory::of(thread);
    let read_item = |index| {
        let pointer = memory.pointer(list, index)?;
        memory.start_of_string(pointer, PAGE_BYTES).map(OsString::from_vec)
    };
    (0..limit).map_while(read_item).collect()
}

/// Reads a page at a time, since the strings of one list mostly lie together.
pub(crate) struct Memory {
    thread: Pid,
    pages: BTreeMap<u64, Vec<u8>>,
    bytes_left: usize,
}

impl Memory {
    pub(crate) fn of(thread: Pid) -> Self {
        Self { thread, pages: BTreeMap::new(), bytes_left: MAX_BYTES }
    }

    /// Returns the bytes from `address` to the end of its page.
    fn rest_of_page(&mut self, address: u64) -> Option<&[u8]> {
        let start = address - address % PAGE_BYTES as u64;
        if !self.pages.contains_key(&start) {
            // Strings that lie far apart take a page each.
            if self.pages.len() * PAGE_BYTES > MAX_BYTES {
                self.pages.clear();
            }
            let mut page = vec![0; PAGE_BYTES];
            let remote = RemoteIoVec { base: start.try_into().ok()?, len: page.len() };
            process_vm_readv(self.thread, &mut [IoSliceMut::new(&mut page)], &[remote]).ok()?;
            self.pages.insert(start, page);
        }
        self.pages.get(&start)?.get((address - start).try_into().ok()?..)
    }

    /// Reads bytes until `end`, which is given each piece with the length so far, says where they end in it.
    fn read(&mut self, address: u64, end: impl Fn(&[u8], usize) -> Option<usize>) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        loop {
            let piece = self.rest_of_page(address.checked_add(bytes.len() as u64)?)?;
            let len = end(piece, bytes.len());
            let piece = &piece[..len.unwrap_or(piece.len())];
            let taken = piece.len();
            bytes.extend_from_slice(piece);
            self.bytes_left = self.bytes_left.checked_sub(taken)?;
            if len.is_some() {
                return Some(bytes);
            }
        }
    }

    /// Reads a string up to its NUL, or else its first `limit` bytes.
    fn start_of_string(&mut self, address: u64, limit: usize) -> Option<Vec<u8>> {
        self.read(address, |piece, len| {
            let left = limit - len;
            memchr::memchr(0, piece).map(|end| end.min(left)).or((left <= piece.len()).then_some(left))
        })
    }

    pub(crate) fn string(&mut self, address: u64) -> Option<Vec<u8>> {
        self.start_of_string(address, usize::MAX)
    }

    fn pointer(&mut self, list: u64, index: usize) -> Option<u64> {
        let address = list.checked_add((POINTER_BYTES * index) as u64)?;
        let word = self.read(address, |piece, len| Some(POINTER_BYTES - len).filter(|&left| left <= piece.len()))?;
        Some(u64::from_ne_bytes(word.try_into().ok()?))
    }

    pub(crate) fn pointers(&mut self, list: u64) -> Option<Vec<u64>> {
        let mut pointers = Vec::new();
        // Linux takes a null list for an empty one.
        if list == 0 {
            return Some(pointers);
        }
        loop {
            match self.pointer(list, pointers.len())? {
                0 => return Some(pointers),
                pointer => pointers.push(pointer),
            }
        }
    }

    pub(crate) fn strings(&mut self, pointers: &[u64]) -> Option<Vec<Vec<u8>>> {
        pointers.iter().map(|&pointer| self.string(pointer)).collect()
    }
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
