//! Operations on paths that need no system call.

use std::os::fd::AsRawFd;
use std::path::{Component, Path, PathBuf};

/// Returns a path that leads to exactly the open file, for the calls that take no descriptor.
pub fn proc_fd_path(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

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
