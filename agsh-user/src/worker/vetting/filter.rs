//! The system calls with which git writes a vetted file, and their arguments.

use std::ffi::OsString;
use std::io::IoSliceMut;
use std::os::unix::ffi::OsStringExt as _;
use std::path::PathBuf;

use libseccomp::{ScmpAction, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

use crate::error::{Doing as _, Result};
use crate::sys::notify::Call;

/// Both the longest path and the unit in which memory can be missing.
const PAGE: usize = 4096;

/// A stopped call. Its paths are as the caller gave them.
pub enum Request {
    /// How git commits a lock file.
    Rename { from: PathBuf, to: PathBuf },
    /// How `git init` learns whether the file system keeps modes.
    Chmod { path: PathBuf, mode: u32 },
    /// How git writes the small files of a linked worktree.
    Create { path: PathBuf },
}

/// Each stop costs two task switches, so the conditions are as narrow as git allows. The thread that answers is under
/// the same filter, and would wait for itself if it made one of these calls.
pub fn add_stops(filter: &mut ScmpFilterContext) -> Result<()> {
    let building = "build the filter for git's writes";
    let masked = |index, mask: u32, value: u32| {
        ScmpArgCompare::new(index, ScmpCompareOp::MaskedEqual(mask.into()), value.into())
    };
    let int = |index, value: i32| masked(index, u32::MAX, value.cast_unsigned());
    let rules: [(&str, &[ScmpArgCompare]); 3] = [
        ("rename", &[]),
        // git passes on the file's type from `stat`, which few other programs do.
        ("chmod", &[masked(1, libc::S_IFMT, libc::S_IFREG)]),
        ("openat", &[int(0, libc::AT_FDCWD), int(2, libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC), int(3, 0o666)]),
    ];
    for (name, when) in rules {
        let call = ScmpSyscall::from_name(name).doing(building)?;
        filter.add_rule_conditional(ScmpAction::Notify, call, when).doing(building)?;
    }
    Ok(())
}

impl Request {
    /// `None` if the caller's memory cannot be read, or the call is not about a name that is ever vetted.
    pub fn of(call: &Call) -> Option<Self> {
        let path = |index: usize| read_path(call.thread, call.arguments[index]);
        let target = |index| path(index).filter(|path| super::vetter::is_of_interest(path));
        match call.number {
            libc::SYS_rename => Some(Self::Rename { to: target(1)?, from: path(0)? }),
            libc::SYS_chmod => Some(Self::Chmod { path: target(0)?, mode: call.arguments[1].try_into().ok()? }),
            libc::SYS_openat => Some(Self::Create { path: target(1)? }),
            _ => None,
        }
    }
}

fn read_path(thread: Pid, address: u64) -> Option<PathBuf> {
    let address = usize::try_from(address).ok()?;
    let mut buffer = [0; PAGE];
    let mut filled = 0;
    // The next page may not be mapped, so it is read only if the path goes on there.
    for end in [PAGE - address % PAGE, PAGE] {
        let remote = RemoteIoVec { base: address.checked_add(filled)?, len: end - filled };
        filled += process_vm_readv(thread, &mut [IoSliceMut::new(&mut buffer[filled..end])], &[remote]).ok()?;
        if let Some(len) = buffer[..filled].iter().position(|&byte| byte == 0) {
            return Some(OsString::from_vec(buffer[..len].into()).into());
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_own(bytes: &[u8]) -> Option<PathBuf> {
        read_path(Pid::this(), bytes.as_ptr().addr() as u64)
    }

    #[test]
    fn a_path_is_read_across_pages_up_to_the_kernels_limit() {
        let mut memory = vec![b'a'; 4 * PAGE];
        let start = PAGE - memory.as_ptr().addr() % PAGE + PAGE - 3;
        memory[start + PAGE] = 0;
        assert_eq!(read_own(&memory[start..]), None);
        assert_eq!(read_own(&memory[start + 1..]).unwrap().as_os_str().len(), PAGE - 1);
        assert_eq!(read_path(Pid::this(), 0), None);
    }
}
