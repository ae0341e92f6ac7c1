//! The paths of a git repository, as a sealed manifest records them.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// A work tree and its history. No path has a link in it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Repository {
    pub work_tree: PathBuf,
    /// Has the objects, refs and settings.
    pub git_dir: PathBuf,
    /// Has this work tree's `HEAD` and index. It differs from `git_dir` only for a linked worktree.
    pub own_dir: PathBuf,
}
