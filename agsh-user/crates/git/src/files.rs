//! Reads the small files of a git directory, which a run may have replaced.

use std::fs::File;
use std::io::{self, Read as _};
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::Path;

/// The size limit for these files. It holds the settings of 10,000 branches, or a rebase of as many commits.
pub const MAX_FILE_BYTES: u64 = 1 << 20;

/// Reads a regular file of at most [`MAX_FILE_BYTES`]. The open never blocks, since a run may have replaced the file
/// with a FIFO.
pub fn read_small(path: &Path) -> io::Result<Vec<u8>> {
    read_open(&File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?)
}

/// Like [`read_small`], but reads an open file from its current offset.
pub fn read_open(file: &File) -> io::Result<Vec<u8>> {
    if !file.metadata()?.is_file() {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let mut content = Vec::new();
    if file.take(MAX_FILE_BYTES + 1).read_to_end(&mut content)? as u64 > MAX_FILE_BYTES {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    Ok(content)
}
