//! A name that a verb is about to write, and the temporary names beside it.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd as _, AsRawFd as _};
use std::os::unix::ffi::OsStrExt as _;
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use agsh_base::sync::lock;
use agsh_common::rights::Rights;
use agsh_jobs::details::{is_temporary_name, temporary_name};
use agsh_jobs::unfinished::{AnnouncedStep, Step, StepAnnouncer, sync};
use agsh_policy::Evaluator;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use nix::unistd::{UnlinkatFlags, unlinkat};

use crate::files::lock::identity;
use crate::files::open::open_regular;
use crate::state::Worker;

/// How much of a directory is searched for temporary names that were left, and how many directories are remembered.
const MAX_SEARCHED_ENTRIES: usize = 10_000;
const MAX_SEARCHED_DIRECTORIES: usize = 4096;

static SEARCHED: Mutex<BTreeSet<(u64, u64)>> = Mutex::new(BTreeSet::new());

/// How the manifest lets a new file get to a name. Trying to find out would put denials in the log.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WriteMethod {
    /// A temporary name has the same rights.
    Exchange,
    /// A temporary name has more rights, so the old file may not move there.
    Rename,
    /// A temporary name has fewer rights, as when the grant is of this one file. Or the name is not granted, and the
    /// kernel's denial should be of that name.
    InPlace,
}

pub(crate) struct Target<'a> {
    /// The name within `directory`, whatever becomes of the names above it.
    pub path: PathBuf,
    pub method: WriteMethod,
    pub steps: &'a StepAnnouncer,
    directory: File,
    may_list: bool,
}

/// A path to an open file or directory.
pub(crate) fn proc_fd_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

pub(crate) fn evaluator(worker: &Worker) -> io::Result<&Evaluator> {
    worker.rules.evaluator().map_err(|error| io::Error::other(error.to_string()))
}

/// Plain `rename` would wait for the thread that vets git's writes.
pub(crate) fn rename(from: &Path, to: &Path, flags: RenameFlags) -> nix::Result<()> {
    renameat2(AT_FDCWD, from, AT_FDCWD, to, flags)
}

/// Puts the names in the real directory `path` on the disk, if the run may open it.
pub(crate) fn sync_directory(worker: &Worker, path: &Path) -> io::Result<()> {
    if evaluator(worker)?.rights(path).contains(Rights::READ)
        && let Ok(directory) = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(path)
    {
        sync(&directory)?;
    }
    Ok(())
}

impl<'a> Target<'a> {
    /// `real` has no links before its last name. The worker knows the manifest only as it was at the start, so
    /// `may_stage` is the broker's word that the run may now write both this name and a temporary one.
    pub(crate) fn of(worker: &'a Worker, real: &Path, need: Rights, may_stage: bool) -> io::Result<Self> {
        let entry = worker.children.path_check.check_entry(real, need)?;
        let (Some(pinned), Some(parent), Some(name)) = (entry.path.parent(), real.parent(), real.file_name()) else {
            return Err(Errno::EISDIR.into());
        };
        if is_temporary_name(name.as_bytes()) {
            return Err(io::Error::other("agsh keeps names of this form for its temporary files; choose another"));
        }
        let directory = File::options().read(true).custom_flags(libc::O_PATH | libc::O_DIRECTORY).open(pinned)?;
        let evaluator = evaluator(worker)?;
        let own = evaluator.rights(real);
        let beside = evaluator.rights(&parent.join(temporary_name(0)));
        let was_granted = own.contains(Rights::WRITE);
        let may_stage = if was_granted { beside.contains(own | Rights::REMOVE) } else { may_stage };
        // Landlock ties the right to execute a single file to its inode, so a new file would lack it.
        let keeps_inode = !worker.children.path_check.is_disabled()
            && own.contains(Rights::EXEC)
            && !evaluator.rights(parent).contains(Rights::EXEC);
        let method = if !may_stage || keeps_inode {
            WriteMethod::InPlace
        } else if own == beside {
            WriteMethod::Exchange
        } else {
            WriteMethod::Rename
        };
        let may_list = !was_granted || evaluator.rights(parent).contains(Rights::READ);
        Ok(Self { path: proc_fd_path(&directory).join(name), method, steps: &worker.steps, directory, may_list })
    }

    pub(crate) fn directory(&self) -> PathBuf {
        proc_fd_path(&self.directory)
    }

    /// Puts the name on the disk. Where the directory cannot be opened, syncing its `file` does that on most file systems.
    pub(crate) fn sync(&self, file: &File) -> io::Result<()> {
        if self.may_list
            && let Ok(directory) = File::open(self.directory())
        {
            return sync(&directory);
        }
        sync(file)
    }

    /// Many watchers wait for a file to be closed after writing, and a staged file is closed under no name.
    pub(crate) fn notify_watchers(&self) {
        if self.method != WriteMethod::InPlace {
            let _ = open_regular(&self.path, File::options().write(true), libc::O_NOFOLLOW);
        }
    }

    /// A name that nothing has yet.
    pub(crate) fn temporary(&self) -> io::Result<Temporary<'_>> {
        let name = temporary_name(getrandom::u64().map_err(io::Error::other)?);
        let path = self.directory().join(&name);
        Ok(Temporary { path, _step: self.steps.announce(Step::TemporaryName(name), self.directory.as_fd())? })
    }

    /// Removes the temporary files that a power cut left in the directory, or a kill of both a run and its caller.
    /// Those that are in use are locked.
    pub(crate) fn remove_stale_files(&self) {
        let Ok(directory) = self.directory.metadata() else { return };
        let mut searched = lock(&SEARCHED);
        if searched.len() == MAX_SEARCHED_DIRECTORIES {
            searched.clear();
        }
        if !self.may_list || self.method == WriteMethod::InPlace || !searched.insert(identity(&directory)) {
            return;
        }
        drop(searched);
        for entry in fs::read_dir(self.directory()).into_iter().flatten().flatten().take(MAX_SEARCHED_ENTRIES) {
            if is_temporary_name(entry.file_name().as_bytes())
                && let Ok((file, _)) = open_regular(&entry.path(), File::options().read(true), libc::O_NOFOLLOW)
                && file.try_lock_shared().is_ok()
            {
                remove(&entry.path());
            }
        }
    }
}

fn remove(path: &Path) {
    let _ = unlinkat(AT_FDCWD, path, UnlinkatFlags::NoRemoveDir);
}

/// Whatever has this name is removed when it is dropped, or when the worker is killed.
pub(crate) struct Temporary<'a> {
    pub path: PathBuf,
    _step: AnnouncedStep<'a>,
}

impl Drop for Temporary<'_> {
    fn drop(&mut self) {
        remove(&self.path);
    }
}
