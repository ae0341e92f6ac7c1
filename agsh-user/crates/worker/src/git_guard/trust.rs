//! Decides whether content for a guarded file is a version that git restores, or something that the run wrote.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt as _;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use agsh_base::hash;
use agsh_git::command::Git;
use agsh_git::history;
use agsh_git::objects::{Entry, Objects, is_blob};
use agsh_policy::{Kind, Repository, links};
use agsh_sys::clock;
use nix::unistd::Pid;

use crate::git_guard::view::RunView;

/// The tolerance for file timestamps, which come from a coarser clock than the one this process reads.
const CLOCK_SLACK: Duration = Duration::from_millis(20);
/// How far a file server's clock may be ahead of this host's.
const MAX_SERVER_SKEW: Duration = Duration::from_mins(1);
const MAX_SEEN: usize = 100_000;

/// The content of a file or symlink in a work tree.
#[derive(Clone)]
pub(crate) enum Content {
    File { bytes: Vec<u8>, mode: u32 },
    Link(PathBuf),
}

impl Content {
    /// Returns the mode that a git tree would record for this content, and the bytes of its blob.
    fn mode_and_blob(&self) -> (u32, &[u8]) {
        match self {
            Self::File { bytes, mode } => (if mode & 0o100 == 0 { Entry::FILE } else { Entry::PROGRAM }, bytes),
            Self::Link(target) => (Entry::LINK, target.as_os_str().as_bytes()),
        }
    }

    fn fingerprint(&self, path: &Path) -> [u8; 32] {
        let (mode, bytes) = self.mode_and_blob();
        hash::sha256(&[path.as_os_str().as_bytes(), b"\0", &mode.to_be_bytes(), bytes])
    }
}

pub(crate) struct Trust {
    /// When the run started, as the time since boot.
    started: Duration,
    /// Fingerprints of the content that git has removed from guarded paths. git may write that content back, as it does
    /// after `git stash`.
    seen: HashSet<[u8; 32]>,
}

impl Trust {
    pub(crate) fn new() -> Self {
        Self { started: clock::since_boot(), seen: HashSet::new() }
    }

    pub(crate) fn remember(&mut self, path: &Path, content: &Content) {
        if self.seen.len() < MAX_SEEN {
            self.seen.insert(content.fingerprint(path));
        }
    }

    /// Whether the process `git` may write `content` to the guarded `path`.
    pub(crate) fn may_write(&self, view: &RunView, git: Pid, path: &Path, content: &Content) -> bool {
        if self.seen.contains(&content.fingerprint(path)) || self.is_in_a_new_clone(view, path) {
            return true;
        }
        // The guards cover only the targets of symlinks that existed when the run started, so a new symlink must not
        // lead to a file that the run can write.
        let leads_to_writable_file =
            |target: &Path| links::real_path(&path.with_file_name(target)).map_or(true, |real| view.may_write(&real));
        if matches!(content, Content::Link(target) if leads_to_writable_file(target))
            && is_in_user_work_tree(view, path)
        {
            return false;
        }
        let (mode, bytes) = content.mode_and_blob();
        is_in_history(view, git, path, |entry| entry.mode == mode && is_blob(&entry.id, bytes))
    }

    /// Whether the process `git` may remove the guarded `path`. The file must be in the history, since an untracked
    /// file, such as a hook that husky installed, could not be restored.
    pub(crate) fn may_remove(view: &RunView, git: Pid, path: &Path) -> bool {
        is_in_history(view, git, path, |_| true)
    }

    /// Whether `path` is in a repository that this run has cloned. No tool acts on the files there until the user
    /// points it at that directory.
    fn is_in_a_new_clone(&self, view: &RunView, path: &Path) -> bool {
        let Some(top) = work_tree_of(path).filter(|top| top.join(".git").is_dir()) else { return false };
        let is_new = top
            .metadata()
            .and_then(|status| status.created())
            .is_ok_and(|created| is_created_since(self.started, created));
        is_new && top != view.workspace() && view.may_write(top) && !view.is_under(Kind::Vetted, path)
    }
}

/// Whether a file with the birth time `created` was created after `started`. The test uses the file's age, so that a
/// wall clock that is behind, or was behind at the start, cannot make an old file look new.
fn is_created_since(started: Duration, created: SystemTime) -> bool {
    match created.elapsed() {
        Ok(age) => age <= clock::since_boot().saturating_sub(started) + CLOCK_SLACK,
        Err(future) => future.duration() <= MAX_SERVER_SKEW,
    }
}

fn work_tree_of(path: &Path) -> Option<&Path> {
    path.ancestors().skip(1).find(|above| above.join(".git").symlink_metadata().is_ok())
}

fn known_repository<'a>(view: &'a RunView, path: &Path) -> Option<&'a Repository> {
    let holding = view.repositories().iter().filter(|repository| path.starts_with(&repository.work_tree));
    holding.max_by_key(|repository| repository.work_tree.as_os_str().len())
}

fn is_in_user_work_tree(view: &RunView, path: &Path) -> bool {
    known_repository(view, path).is_some_and(|known| work_tree_of(path) == Some(&known.work_tree))
}

/// Whether the history from before the run has a version of `path` for which `wanted` is true. A new worktree or clone
/// is looked up in the history of a repository that existed at the start.
fn is_in_history(view: &RunView, git: Pid, path: &Path, wanted: impl Fn(&Entry) -> bool) -> bool {
    let search = |repository: &Repository, top: &Path| {
        let (tips, made_by_runs) = history::trusted_history(repository).ok()?;
        let program = std::fs::read_link(format!("/proc/{git}/exe")).ok()?.with_file_name("git");
        let mut objects = Objects::open(&Git { program, repository: repository.clone() }).ok()?;
        Some(objects.history_has_version((&tips, &made_by_runs), path.strip_prefix(top).ok()?, &wanted))
    };
    let known = known_repository(view, path);
    if known.is_some_and(|known| search(known, &known.work_tree) == Some(true)) {
        return true;
    }
    let Some(top) = work_tree_of(path) else { return false };
    if !view.may_write(top) || is_in_user_work_tree(view, path) {
        return false;
    }
    known.or(view.repositories().first()).is_some_and(|repository| search(repository, top) == Some(true))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_from_before_the_start_or_from_the_future_is_not_new() {
        let started = clock::since_boot();
        let now = SystemTime::now();
        let day = Duration::from_hours(24);
        assert_eq!([now - day, now, now + day].map(|created| is_created_since(started, created)), [false, true, false]);
    }
}
