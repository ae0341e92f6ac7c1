//! Visits every entry of a directory tree, for moves and removals. It follows no symlink and reads no ignore file.

use std::io;
use std::os::unix::ffi::OsStrExt as _;
use std::path::{Path, PathBuf};

use agsh_common::rights::Rights;
use agsh_jobs::details::Kind;
use agsh_jobs::job::Failure;
use nix::dir::{Dir, Type};
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;

use crate::files::failure::failure;
use crate::files::list::kind_of;
use crate::limiter::JobLimiter;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Visit {
    Leaf(Kind),
    Entering,
    Leaving,
}

/// Calls `visit` on every entry of a tree, and on each directory both before and after its contents. `visit` must do
/// its own access checks.
pub(super) fn traverse(
    limiter: &JobLimiter<'_>,
    (root, kind): (&Path, Kind),
    mut visit: impl FnMut(&Path, Visit) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let first = |kind| if kind == Kind::Directory { Visit::Entering } else { Visit::Leaf(kind) };
    let mut pending = vec![(root.to_owned(), first(kind))];
    while let Some((path, step)) = pending.pop() {
        limiter.check().map_err(failure("go on with", &path, Rights::READ))?;
        visit(&path, step)?;
        if step == Visit::Entering {
            pending.push((path.clone(), Visit::Leaving));
            let entries = list(&path).map_err(failure("list", &path, Rights::READ))?;
            pending.extend(entries.into_iter().map(|(path, kind)| (path, first(kind))));
        }
    }
    Ok(())
}

/// Lists a directory, with `O_NOATIME` if the user is permitted, so that a move can preserve its access time.
fn list(directory: &Path) -> io::Result<Vec<(PathBuf, Kind)>> {
    let open = |flags| Dir::open(directory, OFlag::O_DIRECTORY | OFlag::O_CLOEXEC | flags, Mode::empty());
    let mut listing = match open(OFlag::O_NOATIME) {
        Err(Errno::EPERM) => open(OFlag::empty())?,
        opened => opened?,
    };
    let mut entries = Vec::new();
    for entry in listing.iter() {
        let entry = entry?;
        let name = entry.file_name().to_bytes();
        if name == b"." || name == b".." {
            continue;
        }
        let path = directory.join(std::ffi::OsStr::from_bytes(name));
        let kind = match entry.file_type() {
            Some(Type::File) => Kind::File,
            _ => kind_of(path.symlink_metadata()?.file_type()),
        };
        entries.push((path, kind));
    }
    Ok(entries)
}
