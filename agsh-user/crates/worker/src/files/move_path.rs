//! Moves a file or directory tree, by a rename where possible. A symlink is moved itself, and never followed.

use std::io;
use std::os::unix::fs::MetadataExt as _;
use std::path::Path;

use agsh_common::rights::Rights;
use agsh_jobs::details::Kind;
use agsh_jobs::job::Failure;
use agsh_policy::links;
use nix::errno::Errno;
use nix::fcntl::RenameFlags;

use crate::files::copy::{copy_and_remove, new_location, right_to_create};
use crate::files::failure::failure;
use crate::files::make_dir::make_directory;
use crate::files::open::{real_path, resolve_parent};
use crate::files::remove::{check_removable, resolve_removable};
use crate::files::target::{evaluator, rename, sync_directory};
use crate::files::traverse::traverse;
use crate::limiter::JobLimiter;
use crate::state::Worker;

pub(crate) fn move_path(
    worker: &Worker,
    limiter: &JobLimiter<'_>,
    from: &Path,
    to: &Path,
    overwrite: bool,
) -> Result<(), Failure> {
    let path_check = &worker.children.path_check;
    let (from, kind) = resolve_removable(worker, "move", from)?;
    let need = right_to_create(kind);
    let source = path_check.check_entry(&from, Rights::REMOVE).map_err(failure("move", &from, Rights::REMOVE))?;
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
        // Both paths can reach one file through two mounts. The copy would then replace the file, and be removed as the
        // source.
        Ok(found) if from.symlink_metadata().is_ok_and(|own| (own.dev(), own.ino()) == (found.dev(), found.ino())) => {
            return refuse("that is the same file");
        }
        _ => {}
    }
    let missing_directories = to.ancestors().skip(1).take_while(|above| !above.exists()).count();
    if let Some(parent) = to.parent() {
        make_directory(path_check, parent)?;
    }
    let to = resolve_parent(to).map_err(failure("move to", to, need))?;
    let target = path_check.check_entry(&to, need).map_err(failure("move to", &to, need))?;
    for above in to.ancestors().skip(2).take(missing_directories) {
        sync_directory(worker, above).map_err(failure("move to", &to, need))?;
    }

    // In the Landlock tier, rename only if every entry keeps its rights, as the bpf tier's kernel would check.
    // Otherwise the tree is copied.
    let keeps_rights = |path: &Path, _| {
        if path_check.keeps_rights(path, &new_location(path, &from, &to)) { Ok(()) } else { Err(Failure::new("")) }
    };
    if path_check.is_disabled() || traverse(limiter, (&from, kind), keeps_rights).is_ok() {
        let flags = if overwrite { RenameFlags::empty() } else { RenameFlags::RENAME_NOREPLACE };
        match rename(&source.path, &target.path, flags) {
            // Fall back to a copy across file systems, and on those that reject rename flags.
            Err(Errno::EXDEV | Errno::EINVAL) => {}
            Err(errno) => return Err(failure("move", &from, Rights::REMOVE)(errno.into())),
            Ok(()) => return sync_directory(worker, to.parent().unwrap_or(&to)).map_err(failure("move to", &to, need)),
        }
    }
    check_removable(worker, limiter, (&from, kind))?;
    copy_and_remove(worker, limiter, (&from, kind), &to, overwrite)
}

/// Whether the move would put a persistent file into one of the run's private directories, which are discarded when the
/// run ends. `from` must be a real path.
fn would_vanish(worker: &Worker, from: &Path, to: &Path) -> io::Result<bool> {
    let sealed = evaluator(worker)?.sealed();
    let (Some(parent), Some(name)) = (to.parent(), to.file_name()) else { return Ok(false) };
    Ok(sealed.private_dir_of(&real_path(parent)?.join(name)).is_some() && sealed.private_dir_of(from).is_none())
}
