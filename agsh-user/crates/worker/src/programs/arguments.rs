//! Reads the whole command and environment of a stopped `execve`, and takes variables out of it.

use std::ffi::OsStr;
use std::io::IoSlice;
use std::os::unix::ffi::{OsStrExt as _, OsStringExt as _};
use std::path::PathBuf;

use agsh_sys::notify::Call;
use nix::sys::uio::{RemoteIoVec, process_vm_writev};
use nix::unistd::Pid;

use crate::remote_memory::Memory;

pub(super) struct Exec {
    pub program: Vec<u8>,
    pub argv: Vec<Vec<u8>>,
    pub variables: Vec<Vec<u8>>,
    thread: Pid,
    /// The address of the list of variables, and that of each.
    list: u64,
    pointers: Vec<u64>,
}

impl Exec {
    /// Returns `None` if any part cannot be read.
    pub(super) fn read(call: &Call) -> Option<Self> {
        let first = usize::from(call.number == libc::SYS_execveat);
        let mut memory = Memory::of(call.thread);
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
