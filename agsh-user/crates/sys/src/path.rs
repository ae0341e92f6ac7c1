//! Lexical operations on paths.

use std::path::{Component, Path, PathBuf};

/// Removes `.`, `..` and repeated slashes without accessing the file system, so symbolic links are not followed.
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
