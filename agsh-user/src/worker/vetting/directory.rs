//! A directory that is held open, so that what is judged is what is written to.
//!
//! The run controls every name in it. So nothing here follows a link or waits for a FIFO or a lease.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Read as _, Write as _};
use std::os::fd::{AsRawFd as _, OwnedFd};
use std::os::unix::ffi::OsStrExt as _;
use std::os::unix::fs::PermissionsExt as _;
use std::path::{Path, PathBuf};

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, open, openat, openat2, renameat};
use nix::sys::stat::Mode;
use nix::unistd::{Pid, UnlinkatFlags, unlinkat};

/// Holds the settings of 10,000 branches or a rebase of as many commits. The run's other stopped calls wait
/// while a file is vetted.
const MAX_BYTES: u64 = 1 << 20;

pub struct Directory {
    fd: OwnedFd,
    /// Where it was when it was opened. The kernel lets it move only to a place with the same rules.
    pub path: PathBuf,
}

/// The directory and the name in `path`, as the kernel reads it. `Path` would drop a final `/` or `/.`.
pub fn split(path: &Path) -> (&Path, &OsStr) {
    let bytes = path.as_os_str().as_bytes();
    let (parent, name) = bytes.split_at(bytes.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1));
    (Path::new(OsStr::from_bytes(if parent.is_empty() { b"." } else { parent })), OsStr::from_bytes(name))
}

impl Directory {
    /// Opens what `path` means to `thread`.
    pub fn open(thread: Pid, path: &Path) -> io::Result<Self> {
        let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        let cwd = open(format!("/proc/{thread}/cwd").as_str(), flags, Mode::empty())?;
        // A path through /proc/self would lead to the worker's descriptors.
        let fd = openat2(cwd, path, OpenHow::new().flags(flags).resolve(ResolveFlag::RESOLVE_NO_MAGICLINKS))?;
        let path = fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd()))?;
        Ok(Self { fd, path })
    }

    /// Opens a regular file for reading, and gives its permissions.
    pub fn file(&self, name: &OsStr) -> io::Result<(File, u32)> {
        let flags = OFlag::O_RDONLY | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
        let file = File::from(openat(&self.fd, name, flags, Mode::empty())?);
        let status = file.metadata()?;
        if !status.is_file() {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        Ok((file, status.permissions().mode() & 0o777))
    }

    /// The content and permissions of a regular file.
    pub fn read(&self, name: &OsStr) -> io::Result<(Vec<u8>, u32)> {
        let (file, mode) = self.file(name)?;
        let mut content = Vec::new();
        if file.take(MAX_BYTES + 1).read_to_end(&mut content)? as u64 > MAX_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        Ok((content, mode))
    }

    /// Makes a new file, which no other process can have open for writing. Without a `mode`, the umask decides.
    pub fn create(&self, name: &OsStr, content: &[u8], mode: Option<u32>) -> io::Result<()> {
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        let mut file = File::from(openat(&self.fd, name, flags, Mode::from_bits_truncate(mode.unwrap_or(0o666)))?);
        let permit = |file: &File| mode.map_or(Ok(()), |mode| file.set_permissions(Permissions::from_mode(mode)));
        // A part of the content can mean something that the whole does not.
        file.write_all(content).and_then(|()| permit(&file)).inspect_err(|_| drop(self.remove(name)))
    }

    /// Replaces `name` in one step, by way of the name `draft`.
    pub fn replace(&self, name: &OsStr, draft: &OsStr, content: &[u8], mode: u32) -> io::Result<()> {
        // A run that was killed may have left one.
        let _ = self.remove(draft);
        self.create(draft, content, Some(mode))?;
        Ok(renameat(&self.fd, draft, &self.fd, name).inspect_err(|_| drop(self.remove(draft)))?)
    }

    pub fn remove(&self, name: &OsStr) -> io::Result<()> {
        Ok(unlinkat(&self.fd, name, UnlinkatFlags::NoRemoveDir)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_regular_file_within_the_limit_is_read() {
        let temporary = tempfile::tempdir().unwrap();
        let at = |name| temporary.path().join(name);
        File::create(at("full")).unwrap().set_len(MAX_BYTES).unwrap();
        File::create(at("over")).unwrap().set_len(MAX_BYTES + 1).unwrap();
        std::os::unix::fs::symlink("full", at("link")).unwrap();
        nix::unistd::mkfifo(&at("fifo"), Mode::S_IRWXU).unwrap();
        let directory = Directory::open(Pid::this(), temporary.path()).unwrap();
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
