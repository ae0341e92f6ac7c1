//! The run's rules and files, as the vetting thread sees them.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use agsh_common::rights::Rights;
use agsh_ipc::rules::Rules;
use agsh_policy::{Kind, Repository};
use agsh_sys::notify::Answer;
use nix::errno::Errno;

use crate::git_guard::directory::Directory;

/// The name that a stopped call is about.
pub(crate) struct DirEntry {
    pub directory: Directory,
    pub name: OsString,
}

impl DirEntry {
    /// `path` is absolute and has no link in it.
    pub(crate) fn at(path: &Path) -> io::Result<Self> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        Ok(Self { directory: Directory::at(parent)?, name: name.into() })
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.directory.path.join(&self.name)
    }
}

pub(crate) struct RunView {
    rules: Arc<Rules>,
    /// In the Landlock tier, read-only mounts hold the guards, against this thread too. This is the way around them.
    unmounted_root: Option<OwnedFd>,
}

impl RunView {
    pub(crate) fn new(rules: Arc<Rules>, unmounted_root: Option<OwnedFd>) -> Self {
        Self { rules, unmounted_root }
    }

    /// As they were at the start.
    pub(crate) fn rights(&self, path: &Path) -> Rights {
        self.rules.evaluator().map_or(Rights::NONE, |evaluator| evaluator.rights(path))
    }

    pub(crate) fn may_write(&self, path: &Path) -> bool {
        self.rights(path).contains(Rights::WRITE)
    }

    /// Whether only this thread may write `path`.
    pub(crate) fn is_vetted(&self, path: &Path) -> bool {
        self.rights(path) & (Rights::WRITE | Rights::VETTED) == Rights::VETTED
    }

    /// Whether that is so by a rule for git's own files, and by none for a file that another tool reads.
    pub(crate) fn is_vetted_git_file(&self, path: &Path) -> bool {
        self.is_vetted(path) && !self.is_under(Kind::RestoreOnly, path)
    }

    pub(crate) fn is_under(&self, kind: Kind, path: &Path) -> bool {
        self.rules.evaluator().is_ok_and(|evaluator| evaluator.is_under(kind, path))
    }

    pub(crate) fn is_private(&self, path: &Path) -> bool {
        self.rules.evaluator().is_ok_and(|evaluator| evaluator.sealed().private_dir_of(path).is_some())
    }

    /// Those that were there at the start.
    pub(crate) fn repositories(&self) -> &[Repository] {
        self.rules.evaluator().map_or(&[], |evaluator| &evaluator.sealed().survey.repositories)
    }

    /// The user's remotes of the first of those.
    pub(crate) fn remotes(&self) -> impl Iterator<Item = &str> {
        let survey = self.rules.evaluator().ok().map(|evaluator| &evaluator.sealed().survey);
        survey.into_iter().flat_map(|survey| &survey.remotes).map(String::as_str)
    }

    pub(crate) fn repository_at(&self, url: &str) -> Option<&str> {
        self.rules.evaluator().ok()?.sealed().repository_at(url)
    }

    pub(crate) fn workspace(&self) -> &Path {
        &self.rules.workspace
    }

    /// Makes a change in `directory`, also if that is on a read-only mount of the run's own.
    pub(crate) fn change<T>(
        &self,
        directory: &Directory,
        change: impl Fn(&Directory) -> io::Result<T>,
    ) -> io::Result<T> {
        match change(directory) {
            Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => {
                change(&self.unmounted(directory, error)?)
            }
            result => result,
        }
    }

    /// Gives `error` back in a tier that has no such mounts.
    pub(crate) fn unmounted(&self, directory: &Directory, error: io::Error) -> io::Result<Directory> {
        directory.under_root(self.unmounted_root.as_ref().ok_or(error)?)
    }
}

pub(crate) fn to_answer(result: io::Result<()>) -> Answer {
    Answer::Return(result.map_err(|error| error.raw_os_error().map_or(Errno::EIO, Errno::from_raw)))
}
