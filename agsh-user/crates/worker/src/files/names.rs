//! Makes, moves and removes names. A link is always taken as itself, and never followed.

use std::os::unix::ffi::OsStrExt as _;
use std::os::unix::fs::MetadataExt as _;
use std::path::{Path, PathBuf};
use std::{fs, io};

use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_jobs::details::Kind;
use agsh_jobs::job::Failure;
use agsh_policy::{Access, links};
use nix::dir::{Dir, Type};
use nix::errno::Errno;
use nix::fcntl::{OFlag, RenameFlags};
use nix::sys::stat::Mode;

use crate::files::copy::copy_and_remove;
use crate::files::target::{evaluator, rename, sync_directory};
use crate::files::{failure, kind_of, real_path};
use crate::limiter::JobLimiter;
use crate::path_check::PathCheck;
use crate::state::Worker;

/// Returns whether it had to be made. It makes all the directories that are missing, or none.
pub(crate) fn make_directory(gate: &PathCheck, path: &Path) -> Result<bool, Failure> {
    let missing: Vec<_> = path.ancestors().take_while(|above| !above.is_dir()).collect();
    let mut made = Vec::new();
    for directory in missing.into_iter().rev() {
        match gate.entry(directory, Rights::WRITE_DIR).and_then(|entry| fs::create_dir(&entry.path).map(|()| entry)) {
            Ok(entry) => made.push(entry),
            Err(_) if directory.is_dir() => {}
            Err(error) => {
                made.iter().rev().for_each(|entry| drop(fs::remove_dir(&entry.path)));
                return Err(failure("create", directory, Rights::WRITE_DIR)(error));
            }
        }
    }
    Ok(!made.is_empty())
}

/// `path` with the links before its last name followed.
fn real_name(path: &Path) -> io::Result<PathBuf> {
    let (parent, name) =
        path.parent().zip(path.file_name()).ok_or_else(|| io::Error::other("it does not end in a name"))?;
    Ok(parent.canonicalize()?.join(name))
}

/// The real name and kind of something that is about to leave its place.
fn leaving(worker: &Worker, verb: &str, path: &Path) -> Result<(PathBuf, Kind), Failure> {
    let find = || {
        let real = real_name(path)?;
        if worker.rules.workspace.starts_with(&real) {
            return Err(io::Error::other("the workspace would go with it; name what is in the workspace instead"));
        }
        let kind = kind_of(real.symlink_metadata()?.file_type());
        Ok((real, kind))
    };
    find().map_err(failure(verb, path, Rights::REMOVE))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OpenConnection {
    Leaf(Kind),
    Entering,
    Leaving,
}

/// Visits all of a tree, each directory both before and after what is in it. `visit` judges every name itself.
pub(super) fn traverse(
    pace: &JobLimiter<'_>,
    (root, kind): (&Path, Kind),
    mut visit: impl FnMut(&Path, OpenConnection) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let first = |kind| if kind == Kind::Directory { OpenConnection::Entering } else { OpenConnection::Leaf(kind) };
    let mut pending = vec![(root.to_owned(), first(kind))];
    while let Some((path, step)) = pending.pop() {
        pace.check().map_err(failure("go on with", &path, Rights::READ))?;
        visit(&path, step)?;
        if step == OpenConnection::Entering {
            pending.push((path.clone(), OpenConnection::Leaving));
            let entries = list(&path).map_err(failure("list", &path, Rights::READ))?;
            pending.extend(entries.into_iter().map(|(path, kind)| (path, first(kind))));
        }
    }
    Ok(())
}

/// Leaves the time of access as it is if the user may, so that a move can keep it.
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

/// Looks for a deny beforehand, which the kernel would meet only when half the tree was gone.
fn check_removable(worker: &Worker, pace: &JobLimiter<'_>, tree: (&Path, Kind)) -> Result<(), Failure> {
    let evaluator = worker.rules.evaluator().map_err(|error| Failure::new(error.to_string()))?;
    traverse(pace, tree, |path, step| {
        let denied = || {
            Some(evaluator.decide(&Access::Path { path: path.into(), need: Rights::REMOVE }))
                .filter(|decision| decision.by_deny)
        };
        match (step != OpenConnection::Leaving).then(denied).flatten() {
            Some(decision) => Err(Failure {
                refused: Some((text::from_path(path), Rights::REMOVE.0)),
                ..Failure::new(decision.message)
            }),
            None => Ok(()),
        }
    })
}

pub(super) fn remove_one(gate: &PathCheck, path: &Path, is_directory: bool) -> Result<(), Failure> {
    let remove = || {
        let entry = gate.entry(path, Rights::REMOVE)?;
        if is_directory { fs::remove_dir(&entry.path) } else { fs::remove_file(&entry.path) }
    };
    remove().map_err(failure("remove", path, Rights::REMOVE))
}

/// Returns how many names went.
pub(super) fn remove_tree(gate: &PathCheck, pace: &JobLimiter<'_>, tree: (&Path, Kind)) -> Result<u64, Failure> {
    let mut removed = 0;
    let result = traverse(pace, tree, |path, step| match step {
        OpenConnection::Entering => Ok(()),
        _ => remove_one(gate, path, step == OpenConnection::Leaving).map(|()| removed += 1),
    });
    match result {
        Err(failure) if removed > 0 => Err(Failure {
            message: format!("{} {removed} other names were removed before that.", failure.message),
            ..failure
        }),
        result => result.map(|()| removed),
    }
}

pub(crate) fn remove(worker: &Worker, pace: &JobLimiter<'_>, path: &Path, recursive: bool) -> Result<u64, Failure> {
    let gate = &worker.children.gate;
    let (real, kind) = leaving(worker, "remove", path)?;
    if !recursive || kind != Kind::Directory {
        return remove_one(gate, &real, kind == Kind::Directory).map(|()| 1);
    }
    gate.entry(&real, Rights::REMOVE).map_err(failure("remove", &real, Rights::REMOVE))?;
    check_removable(worker, pace, (&real, kind))?;
    remove_tree(gate, pace, (&real, kind))
}

pub(super) fn right_to_make(kind: Kind) -> Rights {
    if kind == Kind::Directory { Rights::WRITE_DIR } else { Rights::WRITE }
}

pub(crate) fn relocate(
    worker: &Worker,
    pace: &JobLimiter<'_>,
    from: &Path,
    to: &Path,
    overwrite: bool,
) -> Result<(), Failure> {
    let gate = &worker.children.gate;
    let (from, kind) = leaving(worker, "move", from)?;
    let need = right_to_make(kind);
    let source = gate.entry(&from, Rights::REMOVE).map_err(failure("move", &from, Rights::REMOVE))?;
    let refuse = |why: &str| Err(failure("move to", to, need)(io::Error::other(why)));
    if to.parent().and_then(|parent| links::real_path(parent).ok()).is_some_and(|parent| parent.starts_with(&from)) {
        return refuse("that lies inside what is being moved");
    }
    if would_vanish(worker, &from, to).map_err(failure("move to", to, need))? {
        return refuse(
            "that directory is the run's own and vanishes when the run ends, and the only copy would go with it. \
             Move it within the workspace, or copy it there with `cp`, or use remove_path",
        );
    }
    match to.symlink_metadata() {
        Ok(found) if found.is_dir() => {
            return refuse("a directory is there; give the whole new name, such as one inside it");
        }
        Ok(_) if !overwrite || kind == Kind::Directory => {
            return refuse("something is there already; `overwrite` lets a file replace a file");
        }
        // By two mounts, the copy would replace the file and then be removed as the source.
        Ok(found) if from.symlink_metadata().is_ok_and(|own| (own.dev(), own.ino()) == (found.dev(), found.ino())) => {
            return refuse("that is the same file");
        }
        _ => {}
    }
    let missing_directories = to.ancestors().skip(1).take_while(|above| !above.exists()).count();
    to.parent().map(|parent| make_directory(gate, parent)).transpose()?;
    let to = real_name(to).map_err(failure("move to", to, need))?;
    let target = gate.entry(&to, need).map_err(failure("move to", &to, need))?;
    for above in to.ancestors().skip(2).take(missing_directories) {
        sync_directory(worker, above).map_err(failure("move to", &to, need))?;
    }

    // A gate that judges lets a rename by only where the kernel of the other tier would.
    let keeps_rights = |path: &Path, _| {
        gate.keeps_rights(path, &moved(path, &from, &to)).then_some(()).ok_or_else(|| Failure::new(""))
    };
    if gate.is_open() || traverse(pace, (&from, kind), keeps_rights).is_ok() {
        let flags = if overwrite { RenameFlags::empty() } else { RenameFlags::RENAME_NOREPLACE };
        match rename(&source.path, &target.path, flags) {
            // Some file systems take no flags.
            Err(Errno::EXDEV | Errno::EINVAL) => {}
            Err(errno) => return Err(failure("move", &from, Rights::REMOVE)(errno.into())),
            Ok(()) => return sync_directory(worker, to.parent().unwrap_or(&to)).map_err(failure("move to", &to, need)),
        }
    }
    check_removable(worker, pace, (&from, kind))?;
    copy_and_remove(worker, pace, (&from, kind), &to, overwrite)
}

/// Whether a move would take something that outlasts the run into one of its private directories. `from` is real.
fn would_vanish(worker: &Worker, from: &Path, to: &Path) -> io::Result<bool> {
    let sealed = evaluator(worker)?.sealed();
    let (Some(parent), Some(name)) = (to.parent(), to.file_name()) else { return Ok(false) };
    Ok(sealed.private_dir_of(&real_path(parent)?.join(name)).is_some() && sealed.private_dir_of(from).is_none())
}

/// Where `path` will be once `from` is `to`.
pub(super) fn moved(path: &Path, from: &Path, to: &Path) -> PathBuf {
    to.iter().chain(path.strip_prefix(from).unwrap_or(path)).collect()
}
