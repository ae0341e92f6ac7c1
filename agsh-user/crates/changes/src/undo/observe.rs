//! Looks at what is at a path now, and opens up what its owner has been locked out of.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::Read as _;
use std::os::fd::{AsFd as _, OwnedFd};
use std::os::unix::ffi::OsStrExt as _;
use std::os::unix::fs::PermissionsExt as _;
use std::path::{Path, PathBuf};

use agsh_sys::path::proc_fd_path;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat::{SFlag, fstat};

use crate::capture::{file_state, state_without_content};
use crate::scope::Scope;
use crate::state::{Gap, Stamp, State, Status};
use crate::{no_follow, objects};

const OWNER_MAY_ALL: u32 = 0o700;
const OWNER_MAY_READ: u32 = 0o400;

pub(super) struct Observed {
    /// `None` if it cannot be read.
    pub state: Option<State>,
    /// The file's `ctime`, or 0 if that is unknown.
    pub changed: i64,
}

pub(super) struct Observer<'a> {
    scope: &'a Scope,
    /// The paths whose modes have been widened, each with its status from before. Dropping this restores them.
    unlocked: BTreeMap<PathBuf, Status>,
    /// The stamp of each file as it was last observed.
    stamps: BTreeMap<PathBuf, Stamp>,
    /// How many more bytes may be read. A sparse file of any size costs a run nothing.
    room: u64,
}

pub(super) fn status(path: &Path) -> nix::Result<Status> {
    let (parent, name) = no_follow::parent(path)?;
    no_follow::status_in(parent.as_fd(), name)
}

/// A file whose mode may be set. A live run can swap what is at a path, so the status and the change both go through one
/// descriptor.
pub(super) struct Handle {
    file: OwnedFd,
    status: Status,
}

impl Handle {
    /// Fails for a file with other hard links, which may be outside the workspace.
    fn open(path: &Path) -> nix::Result<Self> {
        let file = no_follow::open(path, OFlag::O_PATH)?;
        let status = Status::from(fstat(&file)?);
        if status.stamp.has_other_links { Err(Errno::EMLINK) } else { Ok(Self { file, status }) }
    }

    /// Also fails if what is at `path` is not of this `kind`.
    pub(super) fn open_as(path: &Path, kind: SFlag) -> nix::Result<Self> {
        Some(Self::open(path)?).filter(|handle| handle.status.kind == kind).ok_or(Errno::ESTALE)
    }

    pub(super) fn set_mode(&self, mode: u32) -> std::io::Result<()> {
        std::fs::set_permissions(proc_fd_path(&self.file), std::fs::Permissions::from_mode(mode))
    }
}

/// Returns the paths in a directory, or none if it cannot be listed.
pub(super) fn entries(path: &Path) -> Vec<PathBuf> {
    let Ok(mut directory) = no_follow::directory(path) else { return Vec::new() };
    let entries = directory.iter().flatten().filter(|entry| ![c".", c".."].contains(&entry.file_name()));
    entries.map(|entry| path.join(OsStr::from_bytes(entry.file_name().to_bytes()))).collect()
}

impl<'a> Observer<'a> {
    pub(super) fn new(scope: &'a Scope, room: u64) -> Self {
        Self { scope, unlocked: BTreeMap::new(), stamps: BTreeMap::new(), room }
    }

    pub(super) fn observe(&mut self, path: &Path) -> Observed {
        let found = match status(path) {
            Ok(status) => status,
            Err(errno) => return Observed { state: no_follow::is_missing(errno).then_some(State::Absent), changed: 0 },
        };
        self.stamps.insert(path.into(), found.stamp);
        let original = self.unlocked.get(path).unwrap_or(&found);
        let state = if found.kind != SFlag::S_IFREG {
            state_without_content(path, original).ok()
        } else if let Some(room) = self.room.checked_sub(found.stamp.size) {
            self.room = room;
            no_follow::regular_file(path).ok().and_then(|(file, _)| {
                objects::hash((&file).take(found.stamp.size))
                    .and_then(|content| file_state(self.scope, path, &file, original.mode, content))
                    .ok()
            })
        } else {
            Some(original.not_kept(Gap::NoRoom))
        };
        Observed { state, changed: original.stamp.changed }
    }

    /// Whether the file at `path` is as it was when it was last observed. Removing another of its hard links changes
    /// its `ctime`, so that is not compared.
    pub(super) fn is_unchanged(&self, path: &Path, now: &Status) -> bool {
        self.stamps.get(path).is_some_and(|stamp| stamp.has_same_content(now.stamp))
    }

    /// Lets the owner read `path`, and change each recorded directory above it.
    pub(super) fn unlock(&mut self, path: &Path) {
        let roots = self.scope.roots();
        let way: Vec<_> = path.ancestors().take_while(|step| roots.iter().any(|root| step.starts_with(root))).collect();
        for step in way.into_iter().rev() {
            let Ok(handle) = Handle::open(step) else { return };
            let found = handle.status;
            let needed = match found.kind {
                SFlag::S_IFDIR if step == path || Some(step) == path.parent() => OWNER_MAY_ALL,
                SFlag::S_IFDIR => 0o100,
                SFlag::S_IFREG if step == path => OWNER_MAY_READ,
                _ => return,
            };
            if found.mode & needed != needed && handle.set_mode(found.mode | needed).is_ok() {
                self.unlocked.entry(step.into()).or_insert(found);
            }
        }
    }

    /// Gives the directory at `path` its final mode once all steps are done, in place of any that it had.
    pub(super) fn lock_later(&mut self, path: &Path, mode: u32) -> nix::Result<()> {
        self.unlocked.insert(path.into(), Status { mode, ..Handle::open_as(path, SFlag::S_IFDIR)?.status });
        Ok(())
    }

    /// Forgets a path whose file is gone.
    pub(super) fn forget(&mut self, path: &Path) {
        self.unlocked.remove(path);
    }
}

impl Drop for Observer<'_> {
    fn drop(&mut self) {
        for (path, original) in self.unlocked.iter().rev() {
            if let Ok(handle) = Handle::open_as(path, original.kind)
                && handle.status.stamp.inode == original.stamp.inode
            {
                let _ = handle.set_mode(original.mode);
            }
        }
    }
}
