//! File system helpers that the guards share.

use std::path::{Path, PathBuf};

/// A link to `/dev/null` is how a history, a settings file or git's hooks are turned off.
pub fn is_device(path: &Path) -> bool {
    path.parent() == Some(Path::new("/dev"))
}

/// The entries of `directory`, in order. It has none if it cannot be read.
pub fn entries(directory: &Path, limit: usize) -> Vec<(PathBuf, std::fs::FileType)> {
    let listed = std::fs::read_dir(directory).into_iter().flatten().flatten().take(limit);
    let mut entries: Vec<_> = listed.filter_map(|entry| Some((entry.path(), entry.file_type().ok()?))).collect();
    entries.sort_unstable_by(|a, b| a.0.as_os_str().cmp(b.0.as_os_str()));
    entries
}
