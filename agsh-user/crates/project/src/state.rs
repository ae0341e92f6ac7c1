//! A directory that lasts from one run in a project to the next, such as that of an agent's history and settings.
//!
//! Runs can write there, and one may be running now. So no link in it is ever followed, and nothing in it is trusted.

use std::fs::{DirBuilder, File};
use std::io::{self, Write as _};
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt as _;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{OFlag, openat, renameat};
use nix::sys::stat::{Mode, mkdirat};
use nix::unistd::{UnlinkatFlags, symlinkat, unlinkat};

/// The name under which a file is made, before it is renamed into place.
const TEMPORARY: &str = ".agsh-new";

pub struct StateDirectory(File);

impl StateDirectory {
    /// Creates the directory if need be, and locks it against other starts. `path` itself must be out of a run's reach.
    pub fn open(path: &Path) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let directory = File::open(path)?;
        directory.lock()?;
        Ok(Self(directory))
    }

    /// Opens the directory that holds `name`, creating it if need be. Also returns the last component of `name`.
    fn parent<'a>(&self, name: &'a str) -> io::Result<(OwnedFd, &'a str)> {
        let (directories, last) = name.rsplit_once('/').unwrap_or(("", name));
        let mut parent = OwnedFd::from(self.0.try_clone()?);
        for directory in directories.split('/').filter(|directory| !directory.is_empty()) {
            let _ = mkdirat(&parent, directory, Mode::S_IRWXU);
            let flags = OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
            parent = openat(&parent, directory, flags, Mode::empty())?;
        }
        Ok((parent, last))
    }

    pub fn read(&self, name: &str) -> io::Result<File> {
        let (parent, name) = self.parent(name)?;
        Ok(openat(&parent, name, OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC, Mode::empty())?.into())
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> io::Result<()> {
        let (parent, name) = self.parent(name)?;
        let _ = unlinkat(&parent, TEMPORARY, UnlinkatFlags::NoRemoveDir);
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        File::from(openat(&parent, TEMPORARY, flags, Mode::S_IRUSR | Mode::S_IWUSR)?).write_all(content.as_ref())?;
        Ok(renameat(&parent, TEMPORARY, &parent, name)?)
    }

    /// Makes `name` a link to `target`. A file or directory that a run has made under that name stays.
    pub fn link(&self, name: &str, target: &Path) -> io::Result<()> {
        let (parent, name) = self.parent(name)?;
        if nix::fcntl::readlinkat(&parent, name).is_ok_and(|old| old != target.as_os_str()) {
            unlinkat(&parent, name, UnlinkatFlags::NoRemoveDir)?;
        }
        match symlinkat(target, &parent, name) {
            Ok(()) | Err(Errno::EEXIST) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn no_link_that_a_run_left_is_followed() {
        let top = tempfile::tempdir().unwrap();
        let outside = top.path().join("outside");
        let path = top.path().join("state");
        let state = StateDirectory::open(&path).unwrap();
        std::fs::write(&outside, "the user's").unwrap();
        for name in ["settings", TEMPORARY] {
            symlink(&outside, path.join(name)).unwrap();
        }
        symlink(top.path(), path.join("sub")).unwrap();
        assert!(state.read("settings").is_err() && state.write("sub/outside", "new").is_err());
        state.write("settings", "new").unwrap();
        state.write("real/settings", "new").unwrap();
        assert_eq!(io::read_to_string(state.read("settings").unwrap()).unwrap(), "new");
        assert_eq!(std::fs::read_to_string(outside).unwrap(), "the user's");
    }
}
