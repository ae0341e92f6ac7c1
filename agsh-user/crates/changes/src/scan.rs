//! Compares the files' status with a [`Tree`], to find the paths that may have changed. It reads no file.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::fd::{AsFd as _, BorrowedFd};
use std::os::unix::ffi::OsStrExt as _;
use std::path::{Path, PathBuf};

use agsh_jobs::details::is_temporary_name;

use crate::no_follow;
use crate::parallel;
use crate::scope::Scope;
use crate::state::{Gap, State, Status};
use crate::tree::{self, Entry, Listing, Tree};
use crate::watch::{Depth, Watcher};

/// A scan enters no further directories after this many entries. It bounds the time that a start takes.
const MAX_ENTRIES: usize = 500_000;
/// How many directories are listed between two checks of [`MAX_ENTRIES`].
const BATCH: usize = 2048;
const OWNER_MAY_LIST: u32 = 0o500;

pub(crate) enum Found {
    Absent,
    Present(Status),
    Rebuildable,
    /// A directory on the way cannot be entered.
    Hidden,
}

/// What a scan found that differs from the tree.
#[derive(Default)]
pub(crate) struct Findings {
    pub paths: Vec<(PathBuf, Found)>,
    /// The directories that could not be listed, and those that now can be.
    pub gaps: Vec<(PathBuf, Option<Gap>)>,
    /// The directories that are still to be listed.
    pending: Vec<PathBuf>,
    entries: usize,
}

pub(crate) struct Scanner<'a> {
    pub tree: &'a Tree,
    pub scope: &'a Scope,
    pub watcher: Option<&'a Watcher>,
    /// Whether this is a run's first scan. In later ones, a directory that is being kept does not become rebuildable.
    pub is_first: bool,
    /// Whether the run is at work, so that a file verb's temporary file will soon be gone.
    pub is_live: bool,
}

impl Scanner<'_> {
    /// Looks at each of `dirty`. The result is sorted, so a directory comes before its entries.
    pub(crate) fn scan(&self, dirty: &BTreeMap<PathBuf, Depth>) -> Findings {
        let roots = self.scope.roots();
        let mut findings = Findings::default();
        for (path, &depth) in dirty {
            // A directory that is about to be listed covers all beneath it, and sorts just before that.
            let is_covered = findings.pending.last().is_some_and(|directory| path.starts_with(directory));
            let is_in_tree =
                roots.contains(&path.as_path()) || path.parent().is_some_and(|it| self.tree.is_directory(it));
            if is_in_tree && !is_covered && !self.scope.excludes(path) {
                self.look_up(path, depth, &mut findings);
            }
        }
        let mut listed = 0;
        while listed < findings.pending.len() && findings.entries < MAX_ENTRIES {
            let batch = &findings.pending[listed..findings.pending.len().min(listed + BATCH)];
            listed += batch.len();
            for mut part in parallel::map(batch, &mut |_| {}, |directory| self.list(directory)) {
                findings.paths.append(&mut part.paths);
                findings.gaps.append(&mut part.gaps);
                findings.pending.append(&mut part.pending);
                findings.entries += part.entries;
            }
        }
        for directory in findings.pending.split_off(listed) {
            self.note_gap(&directory, Some(Gap::TooManyFiles), &mut findings);
        }
        findings.paths.sort_by(|(first, _), (second, _)| first.cmp(second));
        findings
    }

    fn look_up(&self, path: &Path, depth: Depth, findings: &mut Findings) {
        let known = self.tree.get(path);
        match no_follow::parent(path) {
            Ok((parent, name)) => {
                let status = no_follow::status_in(parent.as_fd(), name);
                self.compare(parent.as_fd(), path.into(), status, known, depth, findings);
            }
            Err(errno) if no_follow::is_missing(errno) => findings.paths.push((path.into(), Found::Absent)),
            Err(_) => self.hide(path.into(), known, findings),
        }
    }

    fn list(&self, path: &Path) -> Findings {
        let mut findings = Findings::default();
        let empty = Listing::default();
        let listing = self.tree.listing(path).unwrap_or(&empty);
        let mut directory = match no_follow::directory(path) {
            Ok(directory) => directory,
            // It has just been removed, which the next scan finds.
            Err(errno) if no_follow::is_missing(errno) => return findings,
            Err(_) => {
                self.note_gap(path, Some(Gap::Unreadable), &mut findings);
                self.hide_entries(path, &mut findings);
                return findings;
            }
        };
        if let Some(watcher) = self.watcher {
            watcher.watch(directory.as_fd(), path);
        }
        let Ok(mut entries) = directory.iter().take(MAX_ENTRIES).collect::<Result<Vec<_>, _>>() else {
            self.note_gap(path, Some(Gap::Unreadable), &mut findings);
            return findings;
        };
        if entries.len() == MAX_ENTRIES {
            self.note_gap(path, Some(Gap::TooManyFiles), &mut findings);
            return findings;
        }
        self.note_gap(path, None, &mut findings);
        entries.retain(|entry| ![c".", c".."].contains(&entry.file_name()));
        findings.entries = entries.len();
        let mut known_count = 0;
        for entry in &entries {
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            let known = listing.entries.get(tree::key(name));
            known_count += usize::from(known.is_some());
            let status = no_follow::status_in(directory.as_fd(), name);
            // Most entries are files that have not changed, and those need no path.
            if status.is_ok_and(|status| !status.is_directory() && is_current(known, &status)) {
                continue;
            }
            let child = path.join(name);
            if !self.scope.excludes(&child) {
                self.compare(directory.as_fd(), child, status, known, Depth::Subtree, &mut findings);
            } else if known.is_some() {
                findings.paths.push((child, Found::Absent));
            }
        }
        if known_count < listing.entries.len() {
            let present: std::collections::HashSet<&[u8]> =
                entries.iter().map(|it| it.file_name().to_bytes()).collect();
            let gone = listing.entries.keys().filter(|name| !present.contains(name.as_slice()));
            findings.paths.extend(gone.map(|name| (path.join(OsStr::from_bytes(name)), Found::Absent)));
        }
        findings
    }

    fn compare(
        &self,
        parent: BorrowedFd<'_>,
        path: PathBuf,
        status: nix::Result<Status>,
        known: Option<&Entry>,
        depth: Depth,
        findings: &mut Findings,
    ) {
        if self.is_live && known.is_none() && path.file_name().is_some_and(|name| is_temporary_name(name.as_bytes())) {
            return;
        }
        let status = match status {
            Ok(status) => status,
            Err(errno) if no_follow::is_missing(errno) => return findings.paths.push((path, Found::Absent)),
            Err(_) => return self.hide(path, known, findings),
        };
        if !status.is_directory() {
            if !is_current(known, &status) {
                findings.paths.push((path, Found::Present(status)));
            }
            return;
        }
        let known_mode = match known {
            Some(Entry { state: State::Directory { mode }, stamp, .. }) if stamp.inode == status.stamp.inode => {
                Some(*mode)
            }
            _ => None,
        };
        let is_kept = known.is_some_and(|known| known.state.is_directory());
        if (self.is_first || !is_kept) && self.scope.is_rebuildable(parent, &path) {
            if known.is_none_or(|known| known.state != State::Rebuildable) {
                findings.paths.push((path, Found::Rebuildable));
            }
            return;
        }
        if depth == Depth::Subtree
            || known_mode.is_none_or(|mode| mode & OWNER_MAY_LIST != OWNER_MAY_LIST && mode != status.mode)
        {
            findings.pending.push(path.clone());
        }
        if known_mode != Some(status.mode) {
            findings.paths.push((path, Found::Present(status)));
        }
    }

    fn note_gap(&self, directory: &Path, gap: Option<Gap>, findings: &mut Findings) {
        if self.tree.listing(directory).and_then(|listing| listing.gap) != gap {
            findings.gaps.push((directory.into(), gap));
        }
    }

    /// Notes that what is at `path` cannot be seen. A run could otherwise hide a change behind a `chmod`.
    fn hide(&self, path: PathBuf, known: Option<&Entry>, findings: &mut Findings) {
        match known.map(|known| &known.state) {
            Some(State::Directory { .. }) => self.hide_entries(&path, findings),
            Some(State::Rebuildable | State::NotKept { why: Gap::Unreadable, inode: 0, .. }) => {}
            _ => findings.paths.push((path, Found::Hidden)),
        }
    }

    fn hide_entries(&self, directory: &Path, findings: &mut Findings) {
        for (path, entry) in self.tree.listing(directory).into_iter().flat_map(|listing| listing.children(directory)) {
            self.hide(path, Some(entry), findings);
        }
    }
}

fn is_current(known: Option<&Entry>, status: &Status) -> bool {
    known.is_some_and(|known| known.is_settled && known.stamp == status.stamp)
}
