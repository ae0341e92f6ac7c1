//! Opens paths that a run controls, without following a symbolic link at any step.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;

use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, OpenHow, ResolveFlag, openat2};
use nix::sys::stat::{SFlag, fstat, fstatat};

use crate::state::Status;

pub(crate) fn open(path: &Path, flags: OFlag) -> nix::Result<OwnedFd> {
    openat2(AT_FDCWD, path, OpenHow::new().flags(flags | OFlag::O_CLOEXEC).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS))
}

/// Opens the directory that holds `path`, and also returns the name of `path` in it.
pub(crate) fn parent(path: &Path) -> nix::Result<(OwnedFd, &OsStr)> {
    let (directory, name) = path.parent().zip(path.file_name()).ok_or(Errno::EINVAL)?;
    Ok((open(directory, OFlag::O_PATH | OFlag::O_DIRECTORY)?, name))
}

pub(crate) fn status_in(directory: BorrowedFd<'_>, name: &OsStr) -> nix::Result<Status> {
    fstatat(directory, name, AtFlags::AT_SYMLINK_NOFOLLOW).map(Status::from)
}

/// Opens `path` for reading. Its access time stays as it is, if the kernel allows that, which it does for the owner.
fn open_to_read(path: &Path, flags: OFlag) -> nix::Result<OwnedFd> {
    match open(path, OFlag::O_RDONLY | OFlag::O_NOATIME | flags) {
        Err(Errno::EPERM) => open(path, OFlag::O_RDONLY | flags),
        opened => opened,
    }
}

pub(crate) fn directory(path: &Path) -> nix::Result<Dir> {
    Dir::from_fd(open_to_read(path, OFlag::O_DIRECTORY)?)
}

/// Opens a regular file for reading. The flags keep the call from blocking if a FIFO has just taken the file's place.
pub(crate) fn regular_file(path: &Path) -> nix::Result<(File, Status)> {
    let file = open_to_read(path, OFlag::O_NONBLOCK | OFlag::O_NOCTTY)?;
    let status = Status::from(fstat(&file)?);
    if status.kind == SFlag::S_IFREG { Ok((file.into(), status)) } else { Err(Errno::ENOENT) }
}

/// Whether an error of these functions means that nothing is at the path. A path through a link leads nowhere.
pub(crate) fn is_missing(errno: Errno) -> bool {
    matches!(errno, Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP)
}
