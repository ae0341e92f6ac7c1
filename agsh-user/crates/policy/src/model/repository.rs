//! The paths of a git repository, as a sealed manifest records them.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// A git work tree and its git directories. None of the paths contains a symlink.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Repository {
    pub work_tree: PathBuf,
    /// The directory with the objects, refs and config.
    pub git_dir: PathBuf,
    /// The directory with this work tree's `HEAD` and index. It differs from `git_dir` only for a linked worktree.
    pub own_dir: PathBuf,
}
