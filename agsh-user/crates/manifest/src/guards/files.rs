//! File system helpers that the guards share.

use std::path::{Path, PathBuf};

/// Returns whether `path` is directly in `/dev`. Users disable a history file, a config file or git's hooks by linking
/// them to `/dev/null`, and the guards must not extend to that device.
pub(crate) fn is_device(path: &Path) -> bool {
    path.parent() == Some(Path::new("/dev"))
}

/// Returns up to `limit` entries of `directory`, sorted by name. A directory that cannot be read counts as empty.
pub(crate) fn entries(directory: &Path, limit: usize) -> Vec<(PathBuf, std::fs::FileType)> {
    let listed = std::fs::read_dir(directory).into_iter().flatten().flatten().take(limit);
    let mut entries: Vec<_> = listed.filter_map(|entry| Some((entry.path(), entry.file_type().ok()?))).collect();
    entries.sort_unstable_by(|a, b| a.0.as_os_str().cmp(b.0.as_os_str()));
    entries
}
