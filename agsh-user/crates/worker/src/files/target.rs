//! The destination of a write, and the temporary files in its directory.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd as _;
use std::os::unix::ffi::OsStrExt as _;
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use agsh_base::sync::lock;
use agsh_common::rights::Rights;
use agsh_jobs::details::{is_temporary_name, temporary_name};
use agsh_jobs::unfinished::{AnnouncedStep, Step, StepAnnouncer, sync};
use agsh_policy::Evaluator;
use agsh_sys::path::proc_fd_path;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use nix::unistd::{UnlinkatFlags, unlinkat};

use crate::files::lock::identity;
use crate::files::open::open_regular;
use crate::state::Worker;

/// Limits on the scan for stale temporary files: the entries read in one directory, and the directories remembered as
/// scanned.
const MAX_SEARCHED_ENTRIES: usize = 10_000;
const MAX_SEARCHED_DIRECTORIES: usize = 4096;

/// The device and inode numbers of the directories that have been scanned for stale temporary files.
static SEARCHED: Mutex<BTreeSet<(u64, u64)>> = Mutex::new(BTreeSet::new());

/// How new content may reach the target under the manifest. This is worked out in advance, because finding out by trial
/// would log denials.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WriteMethod {
    /// Swap a temporary file with the target by `RENAME_EXCHANGE`. Both names have the same rights.
    Exchange,
    /// Rename a temporary file over the target. The temporary name has more rights, so the old file may not move there.
    Rename,
    /// Write the target directly. Either a temporary name has fewer rights, as when only this one file is granted, or
    /// the target is not granted, and the kernel's denial should name the target.
    InPlace,
}

pub(crate) struct Target<'a> {
    /// The target's path through the fd of `directory`, so it stays valid if an ancestor is renamed.
    pub path: PathBuf,
    pub method: WriteMethod,
    pub steps: &'a StepAnnouncer,
    directory: File,
    may_list: bool,
}

pub(crate) fn evaluator(worker: &Worker) -> io::Result<&Evaluator> {
    worker.rules.evaluator().map_err(io::Error::other)
}

/// Renames with `renameat2`. The seccomp filter stops plain `rename` calls, which then wait for the git guard's thread.
/// On arm64 the C library makes that same call here if there are no `flags`.
pub(crate) fn rename(from: &Path, to: &Path, flags: RenameFlags) -> nix::Result<()> {
    renameat2(AT_FDCWD, from, AT_FDCWD, to, flags)
}

/// Fsyncs the directory at the real path `path`, if the run may open it.
pub(crate) fn sync_directory(worker: &Worker, path: &Path) -> io::Result<()> {
    if evaluator(worker)?.rights(path).contains(Rights::READ)
        && let Ok(directory) = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(path)
    {
        sync(&directory)?;
    }
    Ok(())
}

impl<'a> Target<'a> {
    /// Only the last component of `real` may be a symlink. The worker knows the manifest only as it was when the run
    /// started. `may_stage` covers later grants: the broker sets it if the run may now write both the target and a
    /// temporary name.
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
        // Landlock attaches an exec grant for a single file to its inode, so a replacement file would lose the grant.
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

    /// Fsyncs the target's directory. If that cannot be opened, fsyncs `file` instead, which also persists the
    /// directory entry on most file systems.
    pub(crate) fn sync(&self, file: &File) -> io::Result<()> {
        if self.may_list
            && let Ok(directory) = File::open(self.directory())
        {
            return sync(&directory);
        }
        sync(file)
    }

    /// Opens the target for writing and closes it, to trigger `IN_CLOSE_WRITE`. Many file watchers wait for that event,
    /// and a staged file does not raise it under the target's name.
    pub(crate) fn notify_watchers(&self) {
        if self.method != WriteMethod::InPlace {
            let _ = open_regular(&self.path, File::options().write(true), libc::O_NOFOLLOW);
        }
    }

    /// Picks a random temporary name in the target's directory, and announces it to the run's caller.
    pub(crate) fn temporary(&self) -> io::Result<Temporary<'_>> {
        let name = temporary_name(getrandom::u64().map_err(io::Error::other)?);
        let path = self.directory().join(&name);
        Ok(Temporary { path, _step: self.steps.announce(Step::TemporaryName(name), self.directory.as_fd())? })
    }

    /// Removes temporary files that were left in the directory by a power failure, or by a kill of both a run and its
    /// caller. Temporary files that are still in use are locked, and are skipped.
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

/// A temporary name. The file at it is removed when this is dropped, or by the run's caller if the worker is killed.
pub(crate) struct Temporary<'a> {
    pub path: PathBuf,
    _step: AnnouncedStep<'a>,
}

impl Drop for Temporary<'_> {
    fn drop(&mut self) {
        remove(&self.path);
    }
}
