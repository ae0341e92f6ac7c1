//! Finds the value of `${git_dir}`.

use std::fs::File;
use std::io::Read as _;
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::{Component, Path, PathBuf};

/// A pointer file holds one path and a short label.
const MAX_POINTER_BYTES: u64 = 8192;

/// The repository's common directory if `workspace` is a linked worktree, and otherwise its `.git`.
pub fn find(workspace: &Path) -> PathBuf {
    let dot_git = workspace.join(".git");
    common_dir(workspace, &dot_git).unwrap_or(dot_git)
}

/// An earlier run may have written anything in the workspace, so only the repository's side of the
/// link counts as proof.
fn common_dir(workspace: &Path, dot_git: &Path) -> Option<PathBuf> {
    let own = workspace.join(read_pointer(dot_git)?.strip_prefix("gitdir: ")?).canonicalize().ok()?;
    let common = own.parent().filter(|parent| parent.ends_with("worktrees"))?.parent()?;
    // Links are not followed here: one planted in the workspace could make another worktree's pointer fit.
    let points_back = normalize(&own.join(read_pointer(&own.join("gitdir"))?)) == dot_git;
    let is_repository = common.join("HEAD").is_file() && common.join("objects").is_dir();
    (points_back && is_repository && !own.starts_with(workspace) && common.to_str().is_some()).then(|| common.into())
}

fn read_pointer(path: &Path) -> Option<String> {
    // Without O_NONBLOCK, a FIFO in its place would hang every later run.
    let file = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path).ok()?;
    let mut text = String::new();
    file.take(MAX_POINTER_BYTES).read_to_string(&mut text).ok()?;
    Some(text.trim_end_matches(['\r', '\n']).into())
}

/// Removes `.`, `..` and repeated slashes without looking at any file.
pub fn normalize(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for component in path.components() {
        if component == Component::ParentDir {
            normal.pop();
        } else {
            normal.push(component);
        }
    }
    normal
}
