//! Decodes the system calls that the seccomp filter stops.

use std::path::PathBuf;

use agsh_sandbox::TAR_CREATE_FLAGS;
use agsh_sys::notify::Call;
use nix::unistd::Pid;

use crate::remote_memory::read_path;

const IS_ARM64: bool = cfg!(target_arch = "aarch64");
// The calls that the C library makes for the functions of these names. On arm64 they are the `at` variants.
const CHMOD: libc::c_long = if IS_ARM64 { 53 } else { 90 };
pub(crate) const MKDIR: libc::c_long = if IS_ARM64 { 34 } else { 83 };
const RENAME: libc::c_long = if IS_ARM64 { 38 } else { 82 };
const RMDIR: libc::c_long = if IS_ARM64 { UNLINK } else { 84 };
const SYMLINK: libc::c_long = if IS_ARM64 { 36 } else { 88 };
const UNLINK: libc::c_long = if IS_ARM64 { 35 } else { 87 };
/// On arm64, each path of those calls comes after an `AT_FDCWD`.
const SHIFT: usize = IS_ARM64 as usize;

/// What a stopped call would do to its path.
#[derive(Debug)]
pub(crate) enum Operation {
    /// git commits a lock file by renaming it.
    Rename {
        from: PathBuf,
    },
    /// `git init` calls `chmod` to probe whether the file system stores modes.
    Chmod {
        mode: u32,
    },
    /// An open with `O_TRUNC`. git writes the small files of a linked worktree this way, and so does a shell's `>`.
    Create,
    /// An open with the flags that uv and `touch` use to create an empty file.
    Touch,
    /// An open with the flags that GNU tar uses to extract a file.
    Unpack,
    /// An open with `O_EXCL`. git checks files out this way.
    CheckOut {
        mode: u32,
    },
    Symlink {
        target: PathBuf,
    },
    Mkdir,
    Unlink,
    Rmdir,
}

pub(crate) enum Request {
    /// An operation on `path`, exactly as the process passed it. A relative path starts at the process's fd `base`, if
    /// there is one.
    Name { operation: Operation, base: Option<i32>, path: PathBuf },
    /// An `fstat` of the fd through which git writes a checked-out file.
    StatCheckout,
    /// A `close` of that fd.
    CloseCheckout,
}

impl Request {
    /// Decodes `call`. Returns `None` if the calling process's memory cannot be read.
    pub(crate) fn of(call: &Call) -> Option<Self> {
        let path = |index: usize| read_path(call.thread, call.arguments[index]);
        // The kernel ignores the upper 32 bits of an `int` argument.
        let number = |index: usize| u32::try_from(call.arguments[index] & u64::from(u32::MAX)).unwrap_or_default();
        let (operation, base, path) = match call.number {
            RENAME => (Operation::Rename { from: path(SHIFT)? }, None, path(1 + 2 * SHIFT)?),
            SYMLINK => (Operation::Symlink { target: path(0)? }, None, path(1 + SHIFT)?),
            CHMOD => (Operation::Chmod { mode: number(1 + SHIFT) }, None, path(SHIFT)?),
            MKDIR => (Operation::Mkdir, None, path(SHIFT)?),
            RMDIR if !IS_ARM64 || number(2).cast_signed() == libc::AT_REMOVEDIR => {
                (Operation::Rmdir, None, path(SHIFT)?)
            }
            UNLINK => (Operation::Unlink, None, path(SHIFT)?),
            libc::SYS_openat => {
                let operation = match number(2).cast_signed() {
                    TAR_CREATE_FLAGS => Operation::Unpack,
                    flags if flags & libc::O_TRUNC != 0 => Operation::Create,
                    flags if flags & libc::O_EXCL != 0 => Operation::CheckOut { mode: number(3) },
                    _ => Operation::Touch,
                };
                let dir_fd = number(0).cast_signed();
                let base = if dir_fd == libc::AT_FDCWD { None } else { Some(dir_fd) };
                (operation, base, path(1)?)
            }
            libc::SYS_close => {
                // The kernel's events name the process that this thread has last looked at.
                let _ = std::fs::read_link(format!("/proc/{}/cwd", call.thread));
                return Some(Self::CloseCheckout);
            }
            _ => return Some(Self::StatCheckout),
        };
        Some(Self::Name { operation, base, path })
    }
}

/// Returns a git process's arguments, starting at its subcommand.
pub(crate) fn subcommand(git: Pid) -> Vec<String> {
    let line = std::fs::read(format!("/proc/{git}/cmdline")).unwrap_or_default();
    let line = String::from_utf8_lossy(&line);
    let mut words = line.split_terminator('\0').skip(1).peekable();
    while let Some(option) = words.next_if(|word| word.starts_with('-')) {
        if ["-C", "-c", "--git-dir", "--work-tree"].contains(&option) {
            words.next();
        }
    }
    words.map(Into::into).collect()
}
