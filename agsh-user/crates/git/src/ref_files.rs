//! Tells whether a repository's refs can have changed, without starting git.

use std::fs;
use std::os::unix::ffi::OsStrExt as _;
use std::os::unix::fs::MetadataExt as _;
use std::path::{Path, PathBuf};

use agsh_base::hash::Sha256;
use agsh_policy::Repository;
use agsh_sys::clock;

use crate::files::read_small;

/// With more files than this, git is quicker.
const MAX_FILES: usize = 2000;
/// Where git keeps refs, and the settings that say how. Each is in the git directory, or in that of a worktree.
const NAMES: [&str; 7] = ["HEAD", "commondir", "config", "logs/refs/stash", "packed-refs", "refs", "reftable"];
const NANOS_PER_SECOND: i64 = 1_000_000_000;

/// Returns a hash of the content and the change time of all the files from which git lists refs. The content shows a
/// write through a mapping, and the time shows a change that was made and taken back.
///
/// Returns `None` for a file so young that a further change could leave its time as it is, and for anything that could
/// lead git to another file: a link, a symbolic ref to a name outside `refs`, or a reftable, which can hide one.
pub(crate) fn fingerprint(Repository { git_dir, own_dir, .. }: &Repository) -> Option<String> {
    let now = clock::file_time_now();
    let worktrees = git_dir.join("worktrees");
    let linked = if worktrees.exists() { entries(&worktrees)? } else { Vec::new() };
    let directories = linked.iter().chain([git_dir]);
    let mut pending: Vec<PathBuf> = directories.flat_map(|directory| NAMES.map(|name| directory.join(name))).collect();
    let mut hash = Sha256::default();
    hash.update(own_dir.as_os_str().as_bytes());
    for _ in 0..MAX_FILES {
        let Some(path) = pending.pop() else { return Some(hex::encode(hash.finish())) };
        let status = match path.symlink_metadata() {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
            status => status.ok().filter(|status| !status.is_symlink() && !path.ends_with("reftable"))?,
        };
        // A time without a fraction suggests a file system that counts whole seconds, or pairs of them.
        let tick = if status.ctime_nsec() == 0 { 2 * NANOS_PER_SECOND } else { 0 };
        let changed = status.ctime().checked_mul(NANOS_PER_SECOND)?.checked_add(status.ctime_nsec() + tick)?;
        if changed >= now {
            return None;
        }
        let content = if status.is_dir() { Vec::new() } else { read_small(&path).ok()? };
        if content.strip_prefix(b"ref:").is_some_and(|target| !target.trim_ascii().starts_with(b"refs/")) {
            return None;
        }
        if status.is_dir() {
            pending.extend(entries(&path)?);
        }
        hash.update(format!("\0{changed} {} {}\0", content.len(), path.as_os_str().len()).as_bytes());
        hash.update(path.as_os_str().as_bytes());
        hash.update(&content);
    }
    None
}

fn entries(directory: &Path) -> Option<Vec<PathBuf>> {
    let entries = fs::read_dir(directory).ok()?.take(MAX_FILES + 1).map(|entry| Some(entry.ok()?.path()));
    let mut paths = entries.collect::<Option<Vec<_>>>().filter(|paths| paths.len() <= MAX_FILES)?;
    paths.sort_unstable_by(|first, second| first.as_os_str().cmp(second.as_os_str()));
    Some(paths)
}
