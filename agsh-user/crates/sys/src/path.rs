//! Paths as text.

use std::path::{Component, Path, PathBuf};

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
