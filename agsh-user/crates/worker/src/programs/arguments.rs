//! Reads the whole command and environment of a stopped `execve`, and takes variables out of it.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{IoSlice, IoSliceMut};
use std::os::unix::ffi::{OsStrExt as _, OsStringExt as _};
use std::path::PathBuf;

use agsh_sys::notify::Call;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;

const PAGE_BYTES: u64 = 4096;
const POINTER_BYTES: u64 = 8;
/// The kernel starts no program with more than this in its arguments and variables.
const MAX_BYTES: usize = 6 << 20;

pub(super) struct Exec {
    pub program: Vec<u8>,
    pub argv: Vec<Vec<u8>>,
    pub variables: Vec<Vec<u8>>,
    thread: Pid,
    /// The address of the list of variables, and that of each.
    list: u64,
    pointers: Vec<u64>,
}

/// Reads a page at a time, since the strings of one list mostly lie together.
struct Memory {
    thread: Pid,
    pages: BTreeMap<u64, Vec<u8>>,
    bytes_left: usize,
}

impl Memory {
    /// Returns the bytes from `address` to the end of its page.
    fn rest_of_page(&mut self, address: u64) -> Option<&[u8]> {
        let start = address - address % PAGE_BYTES;
        if !self.pages.contains_key(&start) {
            // Strings that lie far apart take a page each.
            if self.pages.len() as u64 * PAGE_BYTES > MAX_BYTES as u64 {
                self.pages.clear();
            }
            let mut page = vec![0; usize::try_from(PAGE_BYTES).ok()?];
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

    fn string(&mut self, address: u64) -> Option<Vec<u8>> {
        self.read(address, |piece, _| memchr::memchr(0, piece))
    }

    fn pointers(&mut self, list: u64) -> Option<Vec<u64>> {
        let mut pointers = Vec::new();
        // Linux takes a null list for an empty one.
        if list == 0 {
            return Some(pointers);
        }
        loop {
            let address = list.checked_add(POINTER_BYTES * pointers.len() as u64)?;
            let word =
                self.read(address, |piece, len| Some(size_of::<u64>() - len).filter(|&left| left <= piece.len()));
            match u64::from_ne_bytes(word?.try_into().ok()?) {
                0 => return Some(pointers),
                pointer => pointers.push(pointer),
            }
        }
    }

    fn strings(&mut self, pointers: &[u64]) -> Option<Vec<Vec<u8>>> {
        pointers.iter().map(|&pointer| self.string(pointer)).collect()
    }
}

impl Exec {
    /// Returns `None` if any part cannot be read.
    pub(super) fn read(call: &Call) -> Option<Self> {
        let first = usize::from(call.number == libc::SYS_execveat);
        let mut memory = Memory { thread: call.thread, pages: BTreeMap::new(), bytes_left: MAX_BYTES };
        let list = call.arguments[first + 2];
        let words = memory.pointers(call.arguments[first + 1])?;
        let pointers = memory.pointers(list)?;
        let mut program = memory.string(call.arguments[first])?;
        // `execveat` names its program by a descriptor, or relative to one.
        let descriptor = i32::try_from(call.arguments[0] & u64::from(u32::MAX))
            .ok()
            .filter(|_| first == 1 && !program.starts_with(b"/"));
        if let Some(descriptor) = descriptor {
            let start = std::fs::read_link(format!("/proc/{}/fd/{descriptor}", call.thread)).ok()?;
            program = if program.is_empty() { start } else { start.join(OsStr::from_bytes(&program)) }
                .into_os_string()
                .into_vec();
        }
        Some(Self {
            program,
            argv: memory.strings(&words)?,
            variables: memory.strings(&pointers)?,
            thread: call.thread,
            list,
            pointers,
        })
    }

    pub(super) fn cwd(&self) -> Option<PathBuf> {
        std::fs::read_link(format!("/proc/{}/cwd", self.thread)).ok()
    }

    /// A shell tries each directory of `PATH`, and only the last of those calls starts anything.
    pub(super) fn is_missing(&self) -> bool {
        let path = self.cwd().unwrap_or_default().join(OsStr::from_bytes(&self.program));
        !path.starts_with("/proc") && !path.starts_with("/dev") && path.try_exists().is_ok_and(|exists| !exists)
    }

    /// Rewrites the caller's list of variables without those that are `unwanted`. Returns whether it has none left.
    pub(super) fn remove_variables(&self, unwanted: impl Fn(&[u8]) -> bool) -> bool {
        let kept = self.pointers.iter().zip(&self.variables).filter(|(_, variable)| !unwanted(variable));
        let list: Vec<u8> = kept.map(|(&pointer, _)| pointer).chain([0]).flat_map(u64::to_ne_bytes).collect();
        if list.len() > size_of_val(self.pointers.as_slice()) {
            return true;
        }
        let Ok(base) = self.list.try_into() else { return false };
        process_vm_writev(self.thread, &[IoSlice::new(&list)], &[RemoteIoVec { base, len: list.len() }])
            == Ok(list.len())
    }
}
