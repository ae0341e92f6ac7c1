//! Lists directories.

use std::ffi::OsString;
use std::fs::{self, FileType};
use std::io;
use std::path::Path;

use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_jobs::details::{Kind, Listing};
use agsh_jobs::job::Failure;

use crate::files::failure::failure;
use crate::path_check::PathCheck;

pub(crate) fn kind_of(kind: FileType) -> Kind {
    if kind.is_file() {
        Kind::File
    } else if kind.is_dir() {
        Kind::Directory
    } else if kind.is_symlink() {
        Kind::Symlink
    } else {
        Kind::Other
    }
}

/// Returns up to `limit` entries of a directory, sorted by name, and whether the directory has more.
pub(crate) fn entries(path_check: &PathCheck, path: &Path, limit: usize) -> io::Result<(Vec<(OsString, Kind)>, bool)> {
    let describe = |entry: fs::DirEntry| (entry.file_name(), entry.file_type().map_or(Kind::Other, kind_of));
    let listed = fs::read_dir(&path_check.check_existing(path, Rights::READ)?.path)?;
    let mut entries = listed.take(limit + 1).map(|entry| entry.map(describe)).collect::<io::Result<Vec<_>>>()?;
    let truncated = entries.len() > limit;
    entries.truncate(limit);
    entries.sort_by(|a, b| a.0.cmp(&b.0));
    Ok((entries, truncated))
}

pub(crate) fn list(path_check: &PathCheck, path: &Path, max_entries: usize) -> Result<Listing, Failure> {
    let (entries, truncated) = entries(path_check, path, max_entries).map_err(failure("list", path, Rights::READ))?;
    Ok(Listing { entries: entries.into_iter().map(|(name, kind)| (text::from_path(name), kind)).collect(), truncated })
}

/// Checks that the run can read the directory `path`, and returns its real path.
pub(crate) fn open_directory(path_check: &PathCheck, path: &Path) -> Result<String, Failure> {
    let open = || {
        let directory = path_check.check_existing(path, Rights::READ)?;
        fs::read_dir(&directory.path)?;
        directory.path.canonicalize().map(text::from_path)
    };
    open().map_err(failure("enter", path, Rights::READ))
}
