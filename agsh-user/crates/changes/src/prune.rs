//! Keeps the store within its limits on age and size.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{Read as _, Seek as _, Write as _};
use std::os::unix::fs::MetadataExt as _;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::time::Duration;

use agsh_sys::clock;
use anyhow::Context as _;
use serde::{Deserialize, Serialize};

use crate::journal::Journal;
use crate::state::{Content, Digest, State};
use crate::store::{JournalFile, Store, entries};
use crate::tree::Tree;

/// How often the store is pruned while it is below its size.
const INTERVAL: Duration = Duration::from_hours(24);
/// The most journals of one workspace. Finding the latest lists them all.
const MAX_JOURNALS: usize = 10_000;
/// A file that belongs to no journal is left for this long, in case a run is just starting.
const STRAY_AGE: Duration = Duration::from_hours(1);

#[derive(Serialize, Deserialize)]
struct Usage {
    bytes: u64,
    /// When the store was last pruned, in seconds since the Unix epoch.
    pruned: i64,
}

/// A journal or a tree, which keeps objects alive.
struct Holder {
    path: PathBuf,
    journal: Option<JournalFile>,
    age: Duration,
    /// Whether it must stay, whatever the limits.
    is_needed: bool,
}

fn now_seconds() -> i64 {
    clock::now_unix_nano() / 1_000_000_000
}

fn age_since(seconds: i64) -> Duration {
    Duration::from_secs((now_seconds() - seconds).try_into().unwrap_or(0))
}

/// Returns the time since the file was last written or linked.
fn age_of(path: &Path) -> Duration {
    age_since(path.symlink_metadata().map_or(0, |status| status.ctime()))
}

impl Store {
    /// Counts what this process has added, and prunes the store if that is due and no other process is adding to it.
    pub fn prune_if_due(&self) -> anyhow::Result<()> {
        let path = self.root.join("usage.json");
        let mut file = File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
        file.lock()?;
        let mut text = Vec::new();
        file.read_to_end(&mut text)?;
        let mut usage: Usage = serde_json::from_slice(&text).unwrap_or(Usage { bytes: 0, pruned: now_seconds() });
        let added = self.objects.added.swap(0, Ordering::Relaxed);
        usage.bytes = usage.bytes.saturating_add(added);
        let is_due = (usage.bytes > self.settings.max_size && added > 0)
            || age_since(usage.pruned) >= INTERVAL.min(self.settings.max_age);
        let lock = self.lock_file()?;
        if is_due && lock.try_lock().is_ok() {
            usage = Usage { bytes: self.prune()?, pruned: now_seconds() };
        } else if added == 0 && !text.is_empty() {
            return Ok(());
        }
        let text = serde_json::to_vec(&usage)?;
        let written = file.rewind().and_then(|()| file.write_all(&text)).and_then(|()| file.set_len(text.len() as u64));
        written.with_context(|| format!("cannot write {}", path.display()))
    }

    /// Keeps the newest journals and trees that fit in nine tenths of the limit, and returns the size that is left.
    fn prune(&self) -> anyhow::Result<u64> {
        let mut holders = self.holders();
        holders.sort_by_key(|holder| (!holder.is_needed, holder.age, std::cmp::Reverse(holder.journal.clone())));
        let mut kept = HashSet::new();
        let mut bytes = 0;
        for holder in holders {
            if holder.is_needed || holder.age < self.settings.max_age {
                let new: HashSet<_> = holder.contents()?.into_iter().filter(|it| !kept.contains(&it.digest)).collect();
                let size =
                    holder.path.metadata().map_or(0, |status| status.len()) + new.iter().map(|it| it.size).sum::<u64>();
                if holder.is_needed || bytes + size <= self.settings.max_size / 10 * 9 {
                    bytes += size;
                    kept.extend(new.into_iter().map(|content| content.digest));
                    continue;
                }
            }
            fs::remove_file(&holder.path).with_context(|| format!("cannot remove {}", holder.path.display()))?;
            if let Some(journal) = &holder.journal {
                let _ = fs::remove_file(journal.first_tree());
            }
        }
        for workspace in self.workspaces() {
            // Each of these fails unless the directory is empty.
            let _ = fs::remove_dir(workspace.open_directory());
            let _ = fs::remove_dir(workspace.0);
        }
        self.sweep(&kept);
        Ok(bytes)
    }

    fn holders(&self) -> Vec<Holder> {
        let mut holders = Vec::new();
        for workspace in self.workspaces() {
            let journals = workspace.journals();
            let tree = |path: PathBuf, is_needed| Holder { age: age_of(&path), path, journal: None, is_needed };
            let is_first_tree = |path: &PathBuf| journals.iter().any(|it| it.is_open && it.first_tree() == *path);
            for path in entries(&workspace.open_directory()).filter(|path| !is_first_tree(path)) {
                if path.extension().is_none_or(|kind| kind != "run") {
                    holders.push(tree(path.clone(), age_of(&path) < STRAY_AGE));
                }
            }
            holders.extend(Some(workspace.tree()).filter(|path| path.exists()).map(|path| tree(path, false)));
            for (newer, journal) in journals.into_iter().rev().enumerate() {
                let is_live = File::open(&journal.path).is_ok_and(|file| file.try_lock_shared().is_err());
                let age = if newer < MAX_JOURNALS { age_of(&journal.path) } else { Duration::MAX };
                holders.push(Holder { path: journal.path.clone(), journal: Some(journal), age, is_needed: is_live });
            }
        }
        // The run that has just ended can be undone, however much it changed.
        if let Some(latest) = holders
            .iter_mut()
            .filter(|it| it.journal.is_some() && !it.is_needed)
            .min_by_key(|it| (it.age, std::cmp::Reverse(it.journal.clone())))
        {
            latest.is_needed = true;
        }
        holders
    }

    /// Removes every object that is not in `kept`, and the temporary files of writers that were killed.
    fn sweep(&self, kept: &HashSet<Digest>) {
        for subdirectory in entries(&self.objects.directory) {
            let _ = fs::remove_file(&subdirectory);
            let start = subdirectory.file_name().unwrap_or_default().as_encoded_bytes();
            for path in entries(&subdirectory) {
                let digest = Digest::parse([start, path.file_name().unwrap_or_default().as_encoded_bytes()].concat());
                if digest.is_none_or(|digest| !kept.contains(&digest)) {
                    let _ = fs::remove_file(path);
                }
            }
        }
    }
}

impl Holder {
    fn contents(&self) -> anyhow::Result<Vec<Content>> {
        let tree_path = self.journal.as_ref().map_or_else(|| self.path.clone(), JournalFile::first_tree);
        let mut contents: Vec<_> =
            Tree::load(&tree_path)?.iter().flat_map(Tree::states).filter_map(State::content).collect();
        // A damaged journal cannot be undone, and must not keep the rest from being pruned.
        if let Some(Ok(journal)) = self.journal.as_ref().map(Journal::read) {
            contents.extend(
                journal.changes().flat_map(|change| [&change.before, &change.after]).filter_map(State::content),
            );
        }
        Ok(contents)
    }
}
