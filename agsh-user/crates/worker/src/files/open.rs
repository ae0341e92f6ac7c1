//! Resolves paths, and opens regular files without side effects on devices or FIFOs.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use agsh_common::rights::Rights;
use agsh_policy::links;
use nix::errno::Errno;

use crate::path_check::PathCheck;

/// These flags keep an open from blocking on a FIFO, and from making a terminal the controlling terminal.
const OPEN_FLAGS: i32 = libc::O_NONBLOCK | libc::O_NOCTTY;

/// How long a call waits for a locked file. Many calls may be queued for the same file, and each of them waits for an
/// fsync.
pub(crate) const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Opens a regular file, and returns it with its size. Other file types are rejected before the open, since opening a
/// device can have side effects, and opening a FIFO unblocks the process at its other end.
pub(crate) fn open_regular(path: &Path, options: &mut fs::OpenOptions, flags: i32) -> io::Result<(File, u64)> {
    let size = |metadata: fs::Metadata| {
        if metadata.is_file() {
            Ok(metadata.len())
        } else if metadata.is_dir() {
            Err(io::Error::other("it is a directory; list_dir lists it"))
        } else {
            Err(io::Error::other("it is a device, FIFO or socket, not a regular file"))
        }
    };
    if let Ok(metadata) = path.metadata() {
        size(metadata)?;
    }
    let deadline = Instant::now() + LOCK_TIMEOUT;
    let file = loop {
        match options.custom_flags(OPEN_FLAGS | flags).open(path) {
            // A nonblocking open fails this way while a writer holds a lease on the file.
            Err(error) if error.kind() == ErrorKind::WouldBlock && Instant::now() < deadline => {
                std::thread::sleep(POLL_INTERVAL);
            }
            opened => break opened?,
        }
    };
    let size = size(file.metadata()?)?;
    Ok((file, size))
}

pub(crate) fn open_to_read(path_check: &PathCheck, path: &Path) -> io::Result<(File, u64)> {
    open_regular(&path_check.check_existing(path, Rights::READ)?.path, File::options().read(true), 0)
}

/// Resolves every symlink in `path`, including a final one whose target does not exist yet.
pub(crate) fn real_path(path: &Path) -> io::Result<PathBuf> {
    links::real_path(path).map_err(|_| Errno::ELOOP.into())
}

/// Resolves the symlinks in `path`, except one in its last component.
pub(crate) fn resolve_parent(path: &Path) -> io::Result<PathBuf> {
    let (parent, name) =
        path.parent().zip(path.file_name()).ok_or_else(|| io::Error::other("it does not end in a name"))?;
    Ok(parent.canonicalize()?.join(name))
}
