//! The work of the file verbs. Nothing here decides what is allowed: it tries, and the gate or the kernel answers.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read as _, Write as _};
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::Path;

use agsh_common::rights::Rights;

use super::gate::{Gate, Refused};
use super::messages::{Failure, FileRead, FileWritten, Kind, Listing};
use crate::text;

/// Opening a FIFO or a terminal must neither wait nor adopt it.
const OPEN_FLAGS: i32 = libc::O_NONBLOCK | libc::O_NOCTTY;

/// For [`Failure::refused`].
pub fn refused_at(path: &Path, need: Rights) -> Option<(String, u8)> {
    Some((text::from_os(crate::policy::real_path(path).ok()?), need.0))
}

fn failure(verb: &str, path: &Path, need: Rights) -> impl Fn(io::Error) -> Failure {
    move |error| Failure {
        message: format!("cannot {verb} {}: {error}", text::from_os(path)),
        missing: None,
        refused: match Refused::within(&error) {
            Some(refused) => Some((text::from_os(&refused.path), refused.need.0)),
            None if error.kind() == ErrorKind::PermissionDenied => refused_at(path, need),
            None => None,
        },
    }
}

/// Returns the file's size.
fn require_regular(file: &File) -> io::Result<u64> {
    match file.metadata()? {
        metadata if metadata.is_file() => Ok(metadata.len()),
        metadata if metadata.is_dir() => Err(io::Error::other("it is a directory; list_dir lists it")),
        _ => Err(io::Error::other("it is a device, FIFO or socket, not a regular file")),
    }
}

pub fn read(gate: &Gate, path: &Path, max_bytes: u64) -> Result<FileRead, Failure> {
    let read = || {
        let file =
            File::options().read(true).custom_flags(OPEN_FLAGS).open(&gate.existing(path, Rights::READ)?.path)?;
        let size = require_regular(&file)?;
        let mut bytes = Vec::with_capacity(usize::try_from(size.min(max_bytes)).unwrap_or(0) + 1);
        // Files in /proc claim to be empty, so only reading tells whether there is more.
        let len = file.take(max_bytes + 1).read_to_end(&mut bytes)? as u64;
        let truncated = len > max_bytes;
        bytes.truncate(bytes.len() - usize::from(truncated));
        Ok(FileRead { text: as_text(bytes, truncated), size: size.max(len), truncated })
    };
    read().map_err(failure("read", path, Rights::READ))
}

fn as_text(mut bytes: Vec<u8>, truncated: bool) -> Option<String> {
    // The cut may have gone through a character.
    if truncated && let Some(cut) = str::from_utf8(&bytes).err().filter(|error| error.error_len().is_none()) {
        bytes.truncate(cut.valid_up_to());
    }
    String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'))
}

/// Writes in place, so the file keeps its mode, owner and other names.
pub fn write(gate: &Gate, path: &Path, content: &str) -> Result<FileWritten, Failure> {
    // A gate that judges makes the directories itself.
    if let Some(parent) = path.parent().filter(|parent| gate.is_open() && !parent.exists()) {
        fs::create_dir_all(parent).map_err(failure("create", parent, Rights::WRITE_DIR))?;
    }
    let write = || {
        let target = gate.writable(path)?;
        let created = !target.path.exists();
        let mut file = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .custom_flags(OPEN_FLAGS | target.flags)
            .open(&target.path)?;
        require_regular(&file)?;
        // Finding the disk full should leave the old content whole.
        if !content.is_empty() {
            let len = content.len().try_into().map_err(io::Error::other)?;
            match nix::fcntl::fallocate(&file, nix::fcntl::FallocateFlags::FALLOC_FL_KEEP_SIZE, 0, len) {
                Err(errno @ (nix::errno::Errno::ENOSPC | nix::errno::Errno::EDQUOT)) => return Err(errno.into()),
                _ => file.write_all(content.as_bytes())?,
            }
        }
        file.set_len(content.len() as u64)?;
        Ok(FileWritten { created })
    };
    write().map_err(failure("write", path, Rights::WRITE))
}

pub fn list(gate: &Gate, path: &Path, max_entries: usize) -> Result<Listing, Failure> {
    let list = || {
        let describe = |entry: io::Result<fs::DirEntry>| {
            let entry = entry?;
            let kind = match entry.file_type() {
                Ok(kind) if kind.is_file() => Kind::File,
                Ok(kind) if kind.is_dir() => Kind::Directory,
                Ok(kind) if kind.is_symlink() => Kind::Symlink,
                _ => Kind::Other,
            };
            Ok((text::from_os(entry.file_name()), kind))
        };
        let directory = gate.existing(path, Rights::READ)?;
        let mut entries =
            fs::read_dir(&directory.path)?.take(max_entries + 1).map(describe).collect::<io::Result<Vec<_>>>()?;
        let truncated = entries.len() > max_entries;
        entries.truncate(max_entries);
        entries.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(Listing { entries, truncated })
    };
    list().map_err(failure("list", path, Rights::READ))
}

pub fn open_directory(gate: &Gate, path: &Path) -> Result<String, Failure> {
    let open = || {
        let directory = gate.existing(path, Rights::READ)?;
        fs::read_dir(&directory.path)?;
        directory
            .path
            .canonicalize()?
            .into_os_string()
            .into_string()
            .map_err(|_| io::Error::other("its real path is not UTF-8"))
    };
    open().map_err(failure("enter", path, Rights::READ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_through_a_character_is_still_text() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("new/file");
        assert!(write(&Gate::default(), &path, "abé").unwrap().created);
        let read = read(&Gate::default(), &path, 3).unwrap();
        assert_eq!((read.text.as_deref(), read.size, read.truncated), (Some("ab"), 4, true));
    }

    #[test]
    fn a_shorter_content_replaces_a_longer_one() {
        let file = tempfile::NamedTempFile::new().unwrap();
        write(&Gate::default(), file.path(), "a long line").unwrap();
        assert!(!write(&Gate::default(), file.path(), "short").unwrap().created);
        assert_eq!(fs::read_to_string(file.path()).unwrap(), "short");
    }

    #[test]
    fn a_fifo_is_refused_without_waiting() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("fifo");
        nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
        assert!(read(&Gate::default(), &path, 10).err().unwrap().message.contains("not a regular file"));
        assert!(write(&Gate::default(), &path, "x").is_err());
    }
}
