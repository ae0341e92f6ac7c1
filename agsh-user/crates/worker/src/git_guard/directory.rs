//! File operations relative to an open directory fd, so that the directory that was checked is the one that is written
//! (no TOCTOU).
//!
//! The run controls every entry in the directory. So nothing here follows a symlink, or blocks on a FIFO or a lease.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Write as _};
use std::os::fd::{AsFd, AsRawFd as _, OwnedFd};
use std::os::unix::ffi::OsStrExt as _;
use std::os::unix::fs::PermissionsExt as _;
use std::path::{Path, PathBuf};

use agsh_git::files;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, open, openat, openat2, readlinkat, renameat};
use nix::sys::stat::{Mode, mkdirat};
use nix::unistd::{Pid, UnlinkatFlags, symlinkat, unlinkat};

const FLAGS: OFlag = OFlag::O_PATH.union(OFlag::O_DIRECTORY).union(OFlag::O_CLOEXEC);
const EXISTING: OFlag = OFlag::O_NOFOLLOW.union(OFlag::O_NONBLOCK).union(OFlag::O_NOCTTY).union(OFlag::O_CLOEXEC);

pub(crate) struct Directory {
    fd: OwnedFd,
    /// The directory's path when it was opened. The kernel allows it to be renamed only to a path with the same rules.
    pub path: PathBuf,
}

/// Splits `path` into its directory and its last component, as the kernel does. `Path`'s own methods would drop a
/// trailing `/` or `/.`.
pub(crate) fn split(path: &Path) -> (&Path, &OsStr) {
    let bytes = path.as_os_str().as_bytes();
    let (parent, name) = bytes.split_at(bytes.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1));
    (Path::new(OsStr::from_bytes(if parent.is_empty() { b"." } else { parent })), OsStr::from_bytes(name))
}

impl Directory {
    /// Opens `path` as `thread` would resolve it: relative to its fd `base`, or else to its working directory.
    pub(crate) fn open(thread: Pid, base: Option<i32>, path: &Path) -> io::Result<Self> {
        let start = base.map_or_else(|| format!("/proc/{thread}/cwd"), |base| format!("/proc/{thread}/fd/{base}"));
        let start = open(start.as_str(), FLAGS, Mode::empty())?;
        // Magic links are refused, since a path through /proc/self would lead to the worker's own fds.
        let fd = openat2(start, path, OpenHow::new().flags(FLAGS).resolve(ResolveFlag::RESOLVE_NO_MAGICLINKS))?;
        let path = fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd()))?;
        Ok(Self { fd, path })
    }

    /// Opens an absolute path that contains no symlinks.
    pub(crate) fn at(path: &Path) -> io::Result<Self> {
        Self::beneath(AT_FDCWD, path, path)
    }

    /// Opens the same path under `root`, which is the root of a different mount tree.
    pub(crate) fn under_root(&self, root: &OwnedFd) -> io::Result<Self> {
        Self::beneath(root, &Path::new(".").join(self.path.strip_prefix("/").unwrap_or(&self.path)), &self.path)
    }

    fn beneath(start: impl AsFd, relative: &Path, path: &Path) -> io::Result<Self> {
        let fd = openat2(start, relative, OpenHow::new().flags(FLAGS).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS))?;
        Ok(Self { fd, path: path.into() })
    }

    /// Opens a regular file for reading, and returns it with its permission bits.
    pub(crate) fn file(&self, name: &OsStr) -> io::Result<(File, u32)> {
        let file = File::from(openat(&self.fd, name, OFlag::O_RDONLY | EXISTING, Mode::empty())?);
        let status = file.metadata()?;
        if !status.is_file() {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        Ok((file, status.permissions().mode() & 0o777))
    }

    /// Returns the content and permission bits of a regular file. The size is limited, because the run's other stopped
    /// calls wait during the read.
    pub(crate) fn read(&self, name: &OsStr) -> io::Result<(Vec<u8>, u32)> {
        let (file, mode) = self.file(name)?;
        Ok((files::read_open(&file)?, mode))
    }

    pub(crate) fn link_target(&self, name: &OsStr) -> io::Result<PathBuf> {
        Ok(readlinkat(&self.fd, name)?.into())
    }

    /// Creates an empty file with `O_EXCL`, so no other process can already have it open for writing. The umask applies
    /// to `mode`.
    pub(crate) fn new_file(&self, name: &OsStr, mode: u32) -> io::Result<File> {
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        Ok(openat(&self.fd, name, flags, Mode::from_bits_truncate(mode))?.into())
    }

    /// Creates a file with `content` and exactly `mode`. If `mode` is `None`, the umask determines it.
    pub(crate) fn create(&self, name: &OsStr, content: &[u8], mode: Option<u32>) -> io::Result<()> {
        let mut file = self.new_file(name, mode.unwrap_or(0o666))?;
        let mut result = file.write_all(content);
        if result.is_ok()
            && let Some(mode) = mode
        {
            result = file.set_permissions(Permissions::from_mode(mode));
        }
        if result.is_err() {
            // Truncated content can have a meaning that the checked content does not have.
            let _ = self.remove(name);
        }
        result
    }

    /// Replaces `name` atomically, by writing the file `draft` and renaming it.
    pub(crate) fn replace(&self, name: &OsStr, draft: &OsStr, content: &[u8], mode: u32) -> io::Result<()> {
        // A run that was killed may have left a draft behind.
        let _ = self.remove(draft);
        self.create(draft, content, Some(mode))?;
        let renamed = renameat(&self.fd, draft, &self.fd, name);
        if renamed.is_err() {
            let _ = self.remove(draft);
        }
        Ok(renamed?)
    }

    /// Overwrites `name` in place. This is for a file that is a mount point, since replacing it would detach the mount.
    pub(crate) fn overwrite(&self, name: &OsStr, content: &[u8], mode: u32) -> io::Result<()> {
        let mut file = File::from(openat(&self.fd, name, OFlag::O_WRONLY | EXISTING, Mode::empty())?);
        file.write_all(content)?;
        file.set_len(content.len() as u64)?;
        file.set_permissions(Permissions::from_mode(mode))
    }

    pub(crate) fn move_to(&self, name: &OsStr, other: &Self, new_name: &OsStr) -> io::Result<()> {
        Ok(renameat(&self.fd, name, &other.fd, new_name)?)
    }

    pub(crate) fn link(&self, name: &OsStr, target: &Path) -> io::Result<()> {
        Ok(symlinkat(target, &self.fd, name)?)
    }

    pub(crate) fn make_directory(&self, name: &OsStr) -> io::Result<()> {
        Ok(mkdirat(&self.fd, name, Mode::from_bits_truncate(0o777))?)
    }

    pub(crate) fn remove(&self, name: &OsStr) -> io::Result<()> {
        Ok(unlinkat(&self.fd, name, UnlinkatFlags::NoRemoveDir)?)
    }

    pub(crate) fn remove_directory(&self, name: &OsStr) -> io::Result<()> {
        Ok(unlinkat(&self.fd, name, UnlinkatFlags::RemoveDir)?)
    }
}

#[cfg(test)]
mod tests {
    use agsh_git::files::MAX_FILE_BYTES;

    use super::*;

    #[test]
    fn only_a_regular_file_within_the_limit_is_read() {
        let temporary = tempfile::tempdir().unwrap();
        let at = |name| temporary.path().join(name);
        File::create(at("full")).unwrap().set_len(MAX_FILE_BYTES).unwrap();
        File::create(at("over")).unwrap().set_len(MAX_FILE_BYTES + 1).unwrap();
        std::os::unix::fs::symlink("full", at("link")).unwrap();
        nix::unistd::mkfifo(&at("fifo"), Mode::S_IRWXU).unwrap();
        let directory = Directory::at(temporary.path()).unwrap();
        assert!(directory.read("full".as_ref()).is_ok());
        for name in ["over", "link", "fifo", "."] {
            assert!(directory.read(name.as_ref()).is_err(), "{name}");
        }
    }

    #[test]
    fn a_final_slash_or_dot_is_not_taken_for_the_name_before_it() {
        for (path, parent, name) in [("a", ".", "a"), ("/a", "/", "a"), ("a/b/", "a/b/", ""), ("a/.", "a/", ".")] {
            assert_eq!(split(path.as_ref()), (parent.as_ref(), name.as_ref()));
        }
    }
}
