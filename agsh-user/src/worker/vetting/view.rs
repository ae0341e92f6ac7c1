//! The run's rules and files, as the vetting thread sees them.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use agsh_common::rights::Rights;
use nix::errno::Errno;

use super::directory::Directory;
use crate::git::Repository;
use crate::policy::Kind;
use crate::sys::notify::Answer;
use crate::worker::Rules;

/// The name that a stopped call is about.
pub struct Place {
    pub directory: Directory,
    pub name: OsString,
}

impl Place {
    /// `path` is absolute and has no link in it.
    pub fn at(path: &Path) -> io::Result<Self> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        Ok(Self { directory: Directory::at(parent)?, name: name.into() })
    }

    pub fn path(&self) -> PathBuf {
        self.directory.path.join(&self.name)
    }
}

pub struct View {
    rules: Arc<Rules>,
    /// In the Landlock tier, read-only mounts hold the guards, against this thread too. This is the way around them.
    unmounted_root: Option<OwnedFd>,
}

impl View {
    pub fn new(rules: Arc<Rules>, unmounted_root: Option<OwnedFd>) -> Self {
        Self { rules, unmounted_root }
    }

    /// As they were at the start.
    pub fn rights(&self, path: &Path) -> Rights {
        self.rules.judge().map_or(Rights::NONE, |judge| judge.rights(path))
    }

    pub fn may_write(&self, path: &Path) -> bool {
        self.rights(path).contains(Rights::WRITE)
    }

    /// Whether only this thread may write `path`.
    pub fn is_vetted(&self, path: &Path) -> bool {
        self.rights(path) & (Rights::WRITE | Rights::VETTED) == Rights::VETTED
    }

    /// Whether that is so by a rule for git's own files, and by none for a file that another tool reads.
    pub fn is_gits_own(&self, path: &Path) -> bool {
        self.is_vetted(path) && !self.is_under(Kind::RestoreOnly, path)
    }

    pub fn is_under(&self, kind: Kind, path: &Path) -> bool {
        self.rules.judge().is_ok_and(|judge| judge.is_under(kind, path))
    }

    pub fn is_private(&self, path: &Path) -> bool {
        self.rules.judge().is_ok_and(|judge| judge.sealed().private_dir_of(path).is_some())
    }

    /// Those that were there at the start.
    pub fn repositories(&self) -> &[Repository] {
        self.rules.judge().map_or(&[], |judge| &judge.sealed().survey.repositories)
    }

    /// The user's remotes of the first of those.
    pub fn remotes(&self) -> impl Iterator<Item = &str> {
        let survey = self.rules.judge().ok().map(|judge| &judge.sealed().survey);
        survey.into_iter().flat_map(|survey| &survey.remotes).map(String::as_str)
    }

    pub fn repository_at(&self, url: &str) -> Option<&str> {
        self.rules.judge().ok()?.sealed().repository_at(url)
    }

    pub fn workspace(&self) -> &Path {
        &self.rules.workspace
    }

    /// Makes a change in `directory`, also if that is on a read-only mount of the run's own.
    pub fn change<T>(&self, directory: &Directory, change: impl Fn(&Directory) -> io::Result<T>) -> io::Result<T> {
        match change(directory) {
            Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => {
                change(&self.unmounted(directory, error)?)
            }
            result => result,
        }
    }

    /// Gives `error` back in a tier that has no such mounts.
    pub fn unmounted(&self, directory: &Directory, error: io::Error) -> io::Result<Directory> {
        directory.seen_from(self.unmounted_root.as_ref().ok_or(error)?)
    }
}

pub fn done(result: io::Result<()>) -> Answer {
    Answer::Return(result.map_err(|error| error.raw_os_error().map_or(Errno::EIO, Errno::from_raw)))
}
