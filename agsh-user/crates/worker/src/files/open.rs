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

/// Opening a FIFO or a terminal must neither wait nor adopt it.
const OPEN_FLAGS: i32 = libc::O_NONBLOCK | libc::O_NOCTTY;

/// Many calls may be ahead in the queue for one file, and each waits for the disk.
pub(crate) const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Opens a regular file, and returns its size too. Anything else is left unopened, since opening a device can
/// have an effect, and opening a FIFO releases whoever waits at its other end.
pub(crate) fn open_regular(path: &Path, options: &mut fs::OpenOptions, flags: i32) -> io::Result<(File, u64)> {
    let size = |metadata: fs::Metadata| match metadata {
        _ if metadata.is_file() => Ok(metadata.len()),
        _ if metadata.is_dir() => Err(io::Error::other("it is a directory; list_dir lists it")),
        _ => Err(io::Error::other("it is a device, FIFO or socket, not a regular file")),
    };
    path.metadata().ok().map(size).transpose()?;
    let deadline = Instant::now() + LOCK_TIMEOUT;
    let file = loop {
        match options.custom_flags(OPEN_FLAGS | flags).open(path) {
            // A writer has a lease on it.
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

/// `path` with every link followed, also one at its end that leads to nothing yet.
pub(crate) fn real_path(path: &Path) -> io::Result<PathBuf> {
    links::real_path(path).map_err(|_| Errno::ELOOP.into())
}

/// `path` with the links before its last name followed.
pub(crate) fn resolve_parent(path: &Path) -> io::Result<PathBuf> {
    let (parent, name) =
        path.parent().zip(path.file_name()).ok_or_else(|| io::Error::other("it does not end in a name"))?;
    Ok(parent.canonicalize()?.join(name))
}
