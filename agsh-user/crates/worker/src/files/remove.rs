//! Removes files and directory trees. A symlink is removed itself, and never followed.

use std::path::{Path, PathBuf};
use std::{fs, io};

use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_jobs::details::Kind;
use agsh_jobs::job::Failure;
use agsh_policy::Access;

use crate::files::failure::failure;
use crate::files::list::kind_of;
use crate::files::open::resolve_parent;
use crate::files::traverse::{Visit, traverse};
use crate::limiter::JobLimiter;
use crate::path_check::PathCheck;
use crate::state::Worker;

pub(crate) fn remove(worker: &Worker, limiter: &JobLimiter<'_>, path: &Path, recursive: bool) -> Result<u64, Failure> {
    let path_check = &worker.children.path_check;
    let (real, kind) = resolve_removable(worker, "remove", path)?;
    if !recursive || kind != Kind::Directory {
        return remove_one(path_check, &real, kind == Kind::Directory).map(|()| 1);
    }
    path_check.check_entry(&real, Rights::REMOVE).map_err(failure("remove", &real, Rights::REMOVE))?;
    check_removable(worker, limiter, (&real, kind))?;
    remove_tree(path_check, limiter, (&real, kind))
}

/// Returns the real path and the kind of an entry that is about to be moved or removed. Refuses the workspace and its
/// ancestors.
pub(super) fn resolve_removable(worker: &Worker, verb: &str, path: &Path) -> Result<(PathBuf, Kind), Failure> {
    let find = || {
        let real = resolve_parent(path)?;
        if worker.rules.workspace.starts_with(&real) {
            return Err(io::Error::other("the workspace would go with it; name what is in the workspace instead"));
        }
        let kind = kind_of(real.symlink_metadata()?.file_type());
        Ok((real, kind))
    };
    find().map_err(failure(verb, path, Rights::REMOVE))
}

/// Fails if a deny covers any entry of the tree. Without this check, the kernel would refuse only after part of the
/// tree was removed.
pub(super) fn check_removable(worker: &Worker, limiter: &JobLimiter<'_>, tree: (&Path, Kind)) -> Result<(), Failure> {
    let evaluator = worker.rules.evaluator().map_err(|error| Failure::new(error.to_string()))?;
    traverse(limiter, tree, |path, step| {
        if step == Visit::Leaving {
            return Ok(());
        }
        let decision = evaluator.decide(&Access::Path { path: path.into(), need: Rights::REMOVE });
        if decision.by_deny {
            let refused = Some((text::from_path(path), Rights::REMOVE.0));
            return Err(Failure { refused, ..Failure::new(decision.message) });
        }
        Ok(())
    })
}

pub(super) fn remove_one(path_check: &PathCheck, path: &Path, is_directory: bool) -> Result<(), Failure> {
    let remove = || {
        let entry = path_check.check_entry(path, Rights::REMOVE)?;
        if is_directory { fs::remove_dir(&entry.path) } else { fs::remove_file(&entry.path) }
    };
    remove().map_err(failure("remove", path, Rights::REMOVE))
}

/// Removes a tree, and returns the number of entries removed.
pub(super) fn remove_tree(
    path_check: &PathCheck,
    limiter: &JobLimiter<'_>,
    tree: (&Path, Kind),
) -> Result<u64, Failure> {
    let mut removed = 0;
    let result = traverse(limiter, tree, |path, step| {
        if step != Visit::Entering {
            remove_one(path_check, path, step == Visit::Leaving)?;
            removed += 1;
        }
        Ok(())
    });
    match result {
        Err(failure) if removed > 0 => Err(Failure {
            message: format!("{} {removed} other names were removed before that.", failure.message),
            ..failure
        }),
        result => result.map(|()| removed),
    }
}
