//! Makes, moves and removes names. A link is always taken as itself, and never followed.

use std::fs::{self, File, FileTimes};
use std::io;
use std::os::unix::fs::{DirBuilderExt as _, MetadataExt as _, OpenOptionsExt as _, symlink};
use std::path::{Path, PathBuf};

use agsh_common::rights::Rights;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};

use super::{failure, kind_of, open_to_read, temporary_beside};
use crate::policy::Access;
use crate::text;
use crate::worker::Worker;
use crate::worker::gate::Gate;
use crate::worker::messages::{Failure, Kind};
use crate::worker::pace::Pace;

/// Returns whether it had to be made. It makes all the directories that are missing, or none.
pub fn make_directory(gate: &Gate, path: &Path) -> Result<bool, Failure> {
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
enum Visit {
    Leaf(Kind),
    Entering,
    Leaving,
}

/// Visits all of a tree, each directory both before and after what is in it. `visit` judges every name itself.
fn traverse(
    pace: &Pace<'_>,
    (root, kind): (&Path, Kind),
    mut visit: impl FnMut(&Path, Visit) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let first = |kind| if kind == Kind::Directory { Visit::Entering } else { Visit::Leaf(kind) };
    let mut pending = vec![(root.to_owned(), first(kind))];
    while let Some((path, step)) = pending.pop() {
        pace.check().map_err(failure("go on with", &path, Rights::READ))?;
        visit(&path, step)?;
        if step == Visit::Entering {
            pending.push((path.clone(), Visit::Leaving));
            let mut list = || {
                for entry in fs::read_dir(&path)? {
                    let entry = entry?;
                    pending.push((entry.path(), first(kind_of(entry.file_type()?))));
                }
                Ok(())
            };
            list().map_err(failure("list", &path, Rights::READ))?;
        }
    }
    Ok(())
}

/// Looks for a deny beforehand, which the kernel would meet only when half the tree was gone.
fn check_removable(worker: &Worker, pace: &Pace<'_>, tree: (&Path, Kind)) -> Result<(), Failure> {
    let judge = worker.rules.judge().map_err(|error| Failure::new(error.to_string()))?;
    traverse(pace, tree, |path, step| {
        let denied = || {
            Some(judge.decide(&Access::Path { path: path.into(), need: Rights::REMOVE }))
                .filter(|decision| decision.by_deny)
        };
        match (step != Visit::Leaving).then(denied).flatten() {
            Some(decision) => Err(Failure {
                refused: Some((text::from_path(path), Rights::REMOVE.0)),
                ..Failure::new(decision.message)
            }),
            None => Ok(()),
        }
    })
}

fn remove_one(gate: &Gate, path: &Path, is_directory: bool) -> Result<(), Failure> {
    let remove = || {
        let entry = gate.entry(path, Rights::REMOVE)?;
        if is_directory { fs::remove_dir(&entry.path) } else { fs::remove_file(&entry.path) }
    };
    remove().map_err(failure("remove", path, Rights::REMOVE))
}

/// Returns how many names went.
fn remove_tree(gate: &Gate, pace: &Pace<'_>, tree: (&Path, Kind)) -> Result<u64, Failure> {
    let mut removed = 0;
    let result = traverse(pace, tree, |path, step| match step {
        Visit::Entering => Ok(()),
        _ => remove_one(gate, path, step == Visit::Leaving).map(|()| removed += 1),
    });
    match result {
        Err(failure) if removed > 0 => Err(Failure {
            message: format!("{} {removed} other names were removed before that.", failure.message),
            ..failure
        }),
        result => result.map(|()| removed),
    }
}

pub fn remove(worker: &Worker, pace: &Pace<'_>, path: &Path, recursive: bool) -> Result<u64, Failure> {
    let gate = &worker.children.gate;
    let (real, kind) = leaving(worker, "remove", path)?;
    if !recursive || kind != Kind::Directory {
        return remove_one(gate, &real, kind == Kind::Directory).map(|()| 1);
    }
    gate.entry(&real, Rights::REMOVE).map_err(failure("remove", &real, Rights::REMOVE))?;
    check_removable(worker, pace, (&real, kind))?;
    remove_tree(gate, pace, (&real, kind))
}

fn right_to_make(kind: Kind) -> Rights {
    if kind == Kind::Directory { Rights::WRITE_DIR } else { Rights::WRITE }
}

pub fn relocate(worker: &Worker, pace: &Pace<'_>, from: &Path, to: &Path, overwrite: bool) -> Result<(), Failure> {
    let gate = &worker.children.gate;
    let (from, kind) = leaving(worker, "move", from)?;
    let need = right_to_make(kind);
    let source = gate.entry(&from, Rights::REMOVE).map_err(failure("move", &from, Rights::REMOVE))?;
    let refuse = |why: &str| Err(failure("move to", to, need)(io::Error::other(why)));
    if to
        .parent()
        .and_then(|parent| crate::policy::real_path(parent).ok())
        .is_some_and(|parent| parent.starts_with(&from))
    {
        return refuse("that lies inside what is being moved");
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
    to.parent().map(|parent| make_directory(gate, parent)).transpose()?;
    let to = real_name(to).map_err(failure("move to", to, need))?;
    let target = gate.entry(&to, need).map_err(failure("move to", &to, need))?;

    // A gate that judges lets a rename by only where the kernel of the other tier would.
    let keeps_rights = |path: &Path, _| {
        gate.keeps_rights(path, &moved(path, &from, &to)).then_some(()).ok_or_else(|| Failure::new(""))
    };
    if gate.is_open() || traverse(pace, (&from, kind), keeps_rights).is_ok() {
        let flags = if overwrite { RenameFlags::empty() } else { RenameFlags::RENAME_NOREPLACE };
        match renameat2(AT_FDCWD, &source.path, AT_FDCWD, &target.path, flags) {
            // Some file systems take no flags.
            Err(Errno::EXDEV | Errno::EINVAL) => {}
            result => return result.map_err(|errno| failure("move", &from, Rights::REMOVE)(errno.into())),
        }
    }
    check_removable(worker, pace, (&from, kind))?;
    let copy = if overwrite && to.symlink_metadata().is_ok() {
        temporary_beside(&to).map_err(failure("move to", &to, need))?
    } else {
        to.clone()
    };
    copy_tree(gate, pace, (&from, kind), &copy)?;
    if copy != to {
        let replaced = gate.entry(&copy, Rights::REMOVE).and_then(|copy| fs::rename(&copy.path, &target.path));
        replaced.map_err(failure("move to", &to, need)).inspect_err(|_| drop(remove_one(gate, &copy, false)))?;
    }
    let left_behind =
        |failure: Failure| Failure::new(format!("the copy at the new name is whole, but agsh {}", failure.message));
    remove_tree(gate, pace, (&from, kind)).map(drop).map_err(left_behind)
}

/// Where `path` will be once `from` is `to`.
fn moved(path: &Path, from: &Path, to: &Path) -> PathBuf {
    to.iter().chain(path.strip_prefix(from).unwrap_or(path)).collect()
}

/// Copies all of it, or takes away what it made.
fn copy_tree(gate: &Gate, pace: &Pace<'_>, (from, kind): (&Path, Kind), to: &Path) -> Result<(), Failure> {
    let mut began = false;
    let copied = traverse(pace, (from, kind), |path, step| {
        let new = moved(path, from, to);
        let need = right_to_make(if let Visit::Leaf(kind) = step { kind } else { Kind::Directory });
        let (unreadable, unwritable) = (failure("read", path, Rights::READ), failure("create", &new, need));
        let source = gate.entry(path, Rights::READ).map_err(&unreadable)?;
        let metadata = source.path.symlink_metadata().map_err(&unreadable)?;
        let target = gate.entry(&new, need).map_err(&unwritable)?;
        let finish = |made: &File| {
            made.set_times(FileTimes::new().set_modified(metadata.modified()?))?;
            made.set_permissions(metadata.permissions())?;
            // The source is about to go.
            made.sync_all()
        };
        let made = match step {
            Visit::Entering => fs::DirBuilder::new().mode(0o700).create(&target.path),
            Visit::Leaving => File::options()
                .read(true)
                .custom_flags(libc::O_DIRECTORY | target.flags)
                .open(&target.path)
                .and_then(|made| finish(&made)),
            Visit::Leaf(Kind::Symlink) => symlink(fs::read_link(&source.path).map_err(&unreadable)?, &target.path),
            Visit::Leaf(_) => {
                let (content, _) = open_to_read(gate, path).map_err(&unreadable)?;
                File::options().write(true).create_new(true).mode(0o600).open(&target.path).and_then(|mut made| {
                    began = true;
                    io::copy(&mut io::BufReader::with_capacity(1 << 20, pace.reading(content)), &mut made)?;
                    finish(&made)
                })
            }
        };
        began |= made.is_ok();
        made.map_err(&unwritable)
    });
    if copied.is_err() && began {
        let _ = remove_tree(gate, &pace.to_the_end(), (to, kind));
    }
    copied
}
