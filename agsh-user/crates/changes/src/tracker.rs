//! Keeps a [`Tree`] in step with the files, and says at each checkpoint what has changed.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::os::fd::{AsFd as _, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use agsh_sys::clock;
use anyhow::Context as _;

use crate::capture::{Captured, Capturer, Writers};
use crate::journal::{Change, Checkpoint, Line, MAX_NOT_KEPT, NotKept, Writer};
use crate::parallel;
use crate::scan::{Findings, Found, Scanner};
use crate::scope::Scope;
use crate::state::{Gap, Stamp, State};
use crate::store::{JournalFile, Store, make_directory};
use crate::tree::{Entry, Tree};
use crate::watch::{Depth, Watcher};

/// The most paths for which [`Change::since`] is remembered.
const MAX_REMEMBERED: usize = 200_000;

/// Is told how many files have been copied, and of how many.
pub type Progress<'a> = &'a mut dyn FnMut(usize, usize);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Occasion {
    /// The start of a run.
    First,
    /// Some time has passed. Files that are being written are left for later.
    Timer,
    /// A call begins or ends.
    Call,
    /// The run has ended. All is scanned, since inotify misses a write through a hard link that is gone again.
    Last,
}

pub(crate) struct Tracker {
    pub store: Arc<Store>,
    pub scope: Scope,
    tree: Tree,
    /// `None` if the host's limits on inotify are too low. Each checkpoint then scans the tree.
    watcher: Option<Watcher>,
    dirty: BTreeMap<PathBuf, Depth>,

    /// See [`Change::since`].
    idle_at: HashMap<PathBuf, i64>,
    /// The directories that have become impossible to list since the start.
    new_gaps: BTreeMap<PathBuf, Gap>,
    room: AtomicU64,
}

impl Tracker {
    fn new(store: Arc<Store>, scope: Scope, tree: Tree, watcher: Option<Watcher>) -> Self {
        let room = AtomicU64::new(store.settings.room());
        Self {
            store,
            scope,
            tree,
            watcher,
            dirty: BTreeMap::new(),
            idle_at: HashMap::new(),
            new_gaps: BTreeMap::new(),
            room,
        }
    }

    /// Copies into the store what it lacks of the workspace, starts to watch it, and saves the tree as `first_tree`.
    pub(crate) fn start(
        store: Arc<Store>,
        scope: Scope,
        first_tree: &Path,
        progress: Progress<'_>,
    ) -> anyhow::Result<Self> {
        let directory = store.workspace_dir(&scope.workspace);
        let _hold = store.hold()?;
        make_directory(&directory.open_directory())?;
        // The link is made first, since another run that starts here may replace the latest tree at any time.
        let _ = fs::hard_link(directory.tree(), first_tree);
        let mut tree = Tree::load(first_tree)?.unwrap_or_default();
        if tree.boot != clock::boot_id() {
            // Objects are not synced, so a power cut can have emptied the latest.
            tree.distrust_if(|state| state.content().is_some_and(|content| !store.objects.has(content)));
            tree.boot = clock::boot_id();
            tree.is_unsaved = true;
        }
        tree.distrust_if(|state| matches!(state, State::NotKept { .. }));
        for path in &scope.excluded {
            tree.distrust(path);
        }
        let mut tracker = Self::new(store, scope, tree, Watcher::new());
        tracker.refresh(Occasion::First, progress);
        tracker.room = AtomicU64::new(tracker.store.settings.room());
        if tracker.tree.is_unsaved {
            let _ = fs::remove_file(first_tree);
            tracker.tree.save(first_tree)?;
            let second_name = first_tree.with_extension("latest");
            // Without hard links, each start hashes every file.
            let _ = fs::hard_link(first_tree, &second_name).and_then(|()| fs::rename(&second_name, directory.tree()));
        }
        Ok(tracker)
    }

    /// Returns what the store has no copy of, sorted.
    pub(crate) fn not_kept(&self) -> Vec<NotKept> {
        let directories = self.tree.listings().filter_map(|(path, listing)| Some((path.to_owned(), listing.gap?)));
        let files = self.tree.find(|entry| matches!(entry.state, State::NotKept { .. })).into_iter();
        let files = files.filter_map(|(path, entry)| match entry.state {
            State::NotKept { why, .. } => Some((path, why)),
            _ => None,
        });
        let mut all: Vec<_> = directories.chain(files).map(|(path, why)| NotKept { path, why }).collect();
        all.sort_by(|first, second| first.path.cmp(&second.path));
        all.dedup_by(|inner, outer| inner.path.starts_with(&outer.path));
        all
    }

    /// Returns a descriptor that is readable once something has changed.
    pub(crate) fn signal(&self) -> Option<BorrowedFd<'_>> {
        self.watcher.as_ref().map(Watcher::as_fd)
    }

    #[cfg(test)]
    pub(crate) fn stop_watching(&mut self) {
        self.watcher = None;
    }

    /// Finds what has changed since the last checkpoint, and appends it to the journal. `label` completes the line.
    pub(crate) fn checkpoint(
        &mut self,
        occasion: Occasion,
        label: Checkpoint,
        journal: &mut Writer,
    ) -> anyhow::Result<()> {
        let is_overdue = journal.is_full();
        if is_overdue && occasion != Occasion::Last {
            return Ok(());
        }
        let _hold = self.store.hold()?;
        let changes = self.refresh(occasion, &mut |_, _| {});
        if !changes.is_empty() {
            let time = clock::now_unix_nano();
            journal.append(&Line::Checkpoint(Checkpoint { time, changes, is_overdue, ..label }))?;
        }
        if occasion == Occasion::Last && !self.new_gaps.is_empty() {
            let gaps = self.new_gaps.iter().take(MAX_NOT_KEPT);
            journal.append(&Line::Unlisted(gaps.map(|(path, &why)| NotKept { path: path.clone(), why }).collect()))?;
        }
        Ok(())
    }

    fn refresh(&mut self, occasion: Occasion, progress: Progress<'_>) -> Vec<Change> {
        let began = clock::now_unix_nano();
        let mut dirty = std::mem::take(&mut self.dirty);
        let is_exact = self.watcher.as_ref().is_some_and(|watcher| watcher.drain(&mut dirty));
        for path in dirty.keys() {
            self.tree.distrust(path);
        }
        // No watch reports what happens to a root itself.
        let depth = if is_exact && occasion != Occasion::First { Depth::Entry } else { Depth::Subtree };
        dirty.extend(self.scope.roots().into_iter().map(|root| (root.to_owned(), depth)));

        let findings = self.scan(&dirty, occasion);
        self.tree.touched_links.clear();
        let mut changes = self.record(findings, occasion, began, progress);
        if occasion == Occasion::First {
            return Vec::new();
        }

        // inotify names only the link through which a file was changed.
        let linked = std::mem::take(&mut self.tree.touched_links);
        let mut unnamed = BTreeMap::new();
        if occasion == Occasion::Last && is_exact {
            unnamed.extend(self.scope.roots().into_iter().map(|root| (root.to_owned(), Depth::Subtree)));
            // The watches are of no more use, and need not be renewed.
            self.watcher = None;
        } else if !linked.is_empty() {
            let links = self.tree.find(|entry| linked.contains(&entry.stamp.inode));
            unnamed.extend(links.into_iter().map(|(path, _)| (path, Depth::Entry)));
        }
        if !unnamed.is_empty() {
            let findings = self.scan(&unnamed, occasion);
            let found = self.record(findings, occasion, began, progress);
            changes.extend(found.into_iter().map(|change| Change { is_indirect: true, ..change }));
        }
        changes
    }

    fn scan(&mut self, dirty: &BTreeMap<PathBuf, Depth>, occasion: Occasion) -> Findings {
        let scanner = Scanner {
            tree: &self.tree,
            scope: &self.scope,
            watcher: self.watcher.as_ref(),
            is_first: occasion == Occasion::First,
            is_live: matches!(occasion, Occasion::Timer | Occasion::Call),
        };
        let findings = scanner.scan(dirty);
        self.watcher.take_if(|watcher| !watcher.is_complete());
        findings
    }

    /// Reads each path that a scan has found, smallest first, so that few files are left out if room runs short.
    fn capture(&mut self, findings: &Findings, occasion: Occasion, progress: Progress<'_>) -> HashMap<usize, Captured> {
        let mut present = Vec::new();
        for (index, (path, found)) in findings.paths.iter().enumerate() {
            if let Found::Present(status) = found {
                present.push((index, path, status));
            }
        }
        if present.is_empty() {
            return HashMap::new();
        }
        present.sort_by_key(|(_, _, status)| status.stamp.size);
        let size = |state: &State| state.content().map_or(0, |content| content.size);
        if occasion == Occasion::First {
            let outdated: u64 =
                findings.paths.iter().filter_map(|(path, _)| self.tree.get(path)).map(|it| size(&it.state)).sum();
            let taken = self.tree.states().map(size).sum::<u64>() - outdated;
            self.room = AtomicU64::new(self.store.settings.room().saturating_sub(taken));
        }
        self.room.fetch_min(self.store.free_bytes(), Ordering::Relaxed);
        let writers = match occasion {
            Occasion::First => Writers::Ignore,
            Occasion::Timer => Writers::Skip,
            Occasion::Call | Occasion::Last => Writers::Report,
        };
        let capturer = Capturer { store: &self.store, scope: &self.scope, room: &self.room, writers };
        let capture = |&(index, path, status): &(usize, &PathBuf, _)| {
            (index, capturer.capture(path, status, self.tree.get(path)))
        };
        parallel::map(&present, &mut |done| progress(done, present.len()), capture).into_iter().collect()
    }

    /// Brings the tree up to date with `findings`, and returns the changes.
    fn record(&mut self, findings: Findings, occasion: Occasion, began: i64, progress: Progress<'_>) -> Vec<Change> {
        let mut captured = self.capture(&findings, occasion, progress);
        // What turns up in a directory that could not be listed may have been there all along.
        let revealed: Vec<_> = findings.gaps.iter().filter(|(_, gap)| gap.is_none()).map(|(path, _)| path).collect();
        let mut changes = Vec::new();
        for (index, (path, found)) in findings.paths.iter().enumerate() {
            let without_stamp = |state| Some(Entry { state, stamp: Stamp::default(), is_settled: false });
            let Captured { entry, may_have_writer } = captured.remove(&index).unwrap_or_else(|| Captured {
                may_have_writer: false,
                entry: without_stamp(match found {
                    Found::Rebuildable => State::Rebuildable,
                    Found::Hidden => State::NotKept { why: Gap::Unreadable, inode: 0, changed: clock::now_unix_nano() },
                    Found::Absent | Found::Present(_) => State::Absent,
                }),
            });
            let Some(entry) = entry else {
                self.dirty.insert(path.clone(), Depth::Subtree);
                continue;
            };
            let mut removed = Vec::new();
            let mut before = self.tree.set(path, &entry, &mut removed);
            if occasion == Occasion::First {
                continue;
            }
            if before.is_absent() && !entry.state.is_absent() && revealed.iter().any(|top| path.starts_with(top)) {
                before = State::NotKept { why: Gap::Unreadable, inode: 0, changed: 0 };
            }
            let idle_at = if may_have_writer { None } else { Some(began) };
            changes.extend(self.change(path.clone(), before, entry.state, entry.stamp.changed, idle_at));
            for (path, before) in removed {
                changes.extend(self.change(path, before, State::Absent, 0, Some(began)));
            }
        }
        for (directory, gap) in findings.gaps {
            self.tree.set_gap(&directory, gap);
            match gap.filter(|_| occasion != Occasion::First) {
                Some(gap) => self.new_gaps.insert(directory, gap),
                None => self.new_gaps.remove(&directory),
            };
        }
        self.new_gaps.retain(|directory, _| self.tree.is_directory(directory));
        changes
    }

    fn change(
        &mut self,
        path: PathBuf,
        before: State,
        after: State,
        changed: i64,
        idle_at: Option<i64>,
    ) -> Option<Change> {
        let since = self.idle_at.get(&path).copied().unwrap_or(0);
        if let Some(time) = idle_at
            && (since != 0 || self.idle_at.len() < MAX_REMEMBERED)
        {
            self.idle_at.insert(path.clone(), time);
        }
        if before.is_same(&after) {
            None
        } else {
            Some(Change { path, before, after, since, changed, is_indirect: false })
        }
    }
}

/// Completes the journal of a run whose caller was killed, by comparing the workspace with what the journal last knew.
/// Any other journal is left as it is. Returns where the journal is now.
pub fn recover(store: &Arc<Store>, file: &JournalFile) -> anyhow::Result<JournalFile> {
    let taken = if file.is_open { Writer::take_over(file)? } else { None };
    let Some((mut writer, journal)) = taken else { return Ok(file.clone()) };
    let mut tree = Tree::load(&file.first_tree())?;
    if let Some(tree) = &mut tree {
        for Change { path, after, .. } in journal.changes() {
            tree.set(
                path,
                &Entry { state: after.clone(), stamp: Stamp::default(), is_settled: false },
                &mut Vec::new(),
            );
        }
    }
    if let Some(tree) = tree {
        let mut tracker = Tracker::new(Arc::clone(store), journal.header.scope, tree, None);
        let label = Checkpoint { is_late: true, ..Checkpoint::default() };
        let recorded = tracker.checkpoint(Occasion::Last, label, &mut writer);
        recorded.with_context(|| format!("cannot complete the record of run {}", file.id))?;
    }
    writer.close()
}
