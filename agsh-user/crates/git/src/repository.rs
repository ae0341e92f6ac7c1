//! Finds the git repository that a directory belongs to.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt as _;
use std::os::unix::fs::MetadataExt as _;
use std::path::{Path, PathBuf};

use agsh_policy::Repository;
use agsh_sys::path::normalize;

use crate::config;
use crate::files::read_small;

/// Returns the repository that git would find from `directory`. A repository above `directory` is ignored if it has
/// another owner, or if it contains one of `homes`. The latter tracks the user's dotfiles, and is not part of a
/// project.
pub fn discover(directory: &Path, homes: &[&Path]) -> Option<Repository> {
    let owner = |path: &Path| path.metadata().ok().map(|status| status.uid());
    let holds_a_home =
        |above: &Path| homes.iter().any(|home| home.canonicalize().is_ok_and(|it| it.starts_with(above)));
    let top = directory.ancestors().find(|above| above.join(".git").symlink_metadata().is_ok())?;
    if top != directory && (holds_a_home(top) || owner(top) != owner(directory)) {
        return None;
    }
    at(top)
}

/// Returns the repository whose work tree is `work_tree`. An earlier run may have written anything there, so a `.git`
/// that points elsewhere is accepted only if its target points back.
pub fn at(work_tree: &Path) -> Option<Repository> {
    let dot_git = work_tree.join(".git");
    let kind = dot_git.symlink_metadata().ok()?.file_type();
    let own_dir = if kind.is_file() {
        work_tree.join(read_pointer(&dot_git)?.strip_prefix("gitdir: ")?).canonicalize().ok()?
    } else {
        dot_git.canonicalize().ok()?
    };
    let git_dir = if own_dir.starts_with(work_tree) {
        own_dir.clone()
    } else if let Some(worktrees) = own_dir.parent().filter(|parent| parent.ends_with("worktrees")) {
        // Symlinks are not resolved here, since one planted in the work tree could make another worktree's pointer
        // match.
        let points_back = normalize(&own_dir.join(read_pointer(&own_dir.join("gitdir"))?)) == dot_git;
        if !points_back {
            return None;
        }
        worktrees.parent()?.into()
    } else if named_work_tree(&own_dir)? == work_tree {
        own_dir.clone()
    } else {
        return None;
    };
    let is_text = [work_tree, &own_dir].iter().all(|path| path.to_str().is_some());
    (is_text && git_dir.join("objects").is_dir()).then(|| Repository { work_tree: work_tree.into(), git_dir, own_dir })
}

/// Returns the `core.worktree` setting, by which a submodule's git directory points back to its work tree.
fn named_work_tree(git_dir: &Path) -> Option<PathBuf> {
    let entries = config::parse(&read_small(&git_dir.join("config")).ok()?)?;
    let value = entries.into_iter().rfind(|entry| entry.key == b"core.worktree")?.value?;
    Some(normalize(&git_dir.join(OsStr::from_bytes(&value.kept))))
}

fn read_pointer(path: &Path) -> Option<String> {
    let text = String::from_utf8(read_small(path).ok()?).ok()?;
    Some(text.trim_end_matches(['\r', '\n']).into())
}
