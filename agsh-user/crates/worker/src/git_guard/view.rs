//! The run's rules and files, as the git guard's thread sees them.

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

/// The directory entry that a stopped call operates on.
pub(crate) struct DirEntry {
    pub directory: Directory,
    pub name: OsString,
}

impl DirEntry {
    /// Opens the parent of `path`, which must be absolute and contain no symlinks.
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
    /// In the Landlock tier, the root directory without the run's own mounts. The read-only mounts that enforce the
    /// guards there also apply to this thread, which bypasses them through this fd.
    unmounted_root: Option<OwnedFd>,
}

impl RunView {
    pub(crate) fn new(rules: Arc<Rules>, unmounted_root: Option<OwnedFd>) -> Self {
        Self { rules, unmounted_root }
    }

    /// The rights on `path` when the run started. Later grants are not included.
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

    /// Whether `path` is vetted as one of git's own files, and not also guarded as a file that another tool reads.
    pub(crate) fn is_vetted_git_file(&self, path: &Path) -> bool {
        self.is_vetted(path) && !self.is_under(Kind::RestoreOnly, path)
    }

    pub(crate) fn is_under(&self, kind: Kind, path: &Path) -> bool {
        self.rules.evaluator().is_ok_and(|evaluator| evaluator.is_under(kind, path))
    }

    pub(crate) fn is_private(&self, path: &Path) -> bool {
        self.rules.evaluator().is_ok_and(|evaluator| evaluator.sealed().private_dir_of(path).is_some())
    }

    /// The repositories that existed when the run started. The workspace's repository is first.
    pub(crate) fn repositories(&self) -> &[Repository] {
        self.rules.evaluator().map_or(&[], |evaluator| &evaluator.sealed().survey.repositories)
    }

    /// The names of the user's remotes in the workspace's repository.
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

    /// Applies `change` to `directory`. If a read-only mount of the run blocks it, retries without the run's mounts.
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

    /// Opens `directory` without the run's own mounts. Returns `error` if the run has no such mounts.
    pub(crate) fn unmounted(&self, directory: &Directory, error: io::Error) -> io::Result<Directory> {
        directory.under_root(self.unmounted_root.as_ref().ok_or(error)?)
    }
}

/// Turns the result of a change that the worker made into the return value of the stopped call.
pub(crate) fn to_answer(result: io::Result<()>) -> Answer {
    Answer::Return(result.map_err(|error| error.raw_os_error().map_or(Errno::EIO, Errno::from_raw)))
}
