//! Chooses the changes that an undo is about.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use agsh_base::text;
use agsh_jobs::changes::Selection;
use anyhow::{Context as _, ensure};

use crate::history::{History, call_name};
use crate::journal::Journal;
use crate::report;
use crate::state::State;
use crate::store::Store;

/// What earlier undos of the same run may have left at each path.
pub type EarlierUndos = HashMap<PathBuf, Vec<Leftover>>;

pub enum Leftover {
    Restored(State),
    /// The undo was interrupted, perhaps after it had removed the file and before it had put the old one there.
    Missing,
}

pub struct Undo<'a> {
    pub store: &'a Store,
    pub history: &'a History,
    /// The run whose changes are undone, together with those of its descendants.
    pub run: &'a str,
    pub selection: &'a Selection,
    pub earlier: EarlierUndos,
    /// Whether to overwrite what others have changed, and to take the changes that seem to be theirs too.
    pub force: bool,
}

pub fn earlier_undos(store: &Store, history: &History) -> anyhow::Result<EarlierUndos> {
    let mut earlier = EarlierUndos::new();
    let journals = store.workspace_dir(&history.header.scope.workspace).journals();
    for file in journals.iter().skip_while(|file| file.id != history.header.id).filter(|file| file.is_undo) {
        let journal = Journal::read(file)?;
        for change in journal.changes().filter(|_| journal.header.undoes.as_ref() == Some(&history.header.id)) {
            let leftovers = earlier.entry(change.path.clone()).or_default();
            leftovers.push(Leftover::Restored(change.after.clone()));
            leftovers.extend((!journal.is_closed()).then_some(Leftover::Missing));
        }
    }
    Ok(earlier)
}

impl<'a> Undo<'a> {
    /// Returns, for each path, the indexes of its chosen changes in order.
    pub(super) fn chosen(&self) -> anyhow::Result<BTreeMap<&'a Path, Vec<usize>>> {
        let history = self.history;
        let call = self.selection.call.as_ref().map(|id| self.find_call(id, false)).transpose()?;
        let before = self.selection.before.as_ref().map(|id| self.find_call(id, true)).transpose()?;
        let first = before.map_or(0, |call| history.calls[call].first_change);
        let paths = self.paths();
        let mut chosen: BTreeMap<&Path, Vec<usize>> = BTreeMap::new();
        for (index, attributed) in history.changes.iter().enumerate().skip(first) {
            let change = &attributed.change;
            let is_own = attributed.by.map_or(self.force && !paths.is_empty(), |by| history.is_within(by, self.run));
            // A path cannot come back without the directories above it.
            let is_lost_parent = change.before.is_directory() && !change.after.is_directory();
            let is_named =
                |named: &PathBuf| change.path.starts_with(named) || (is_lost_parent && named.starts_with(&change.path));
            if is_own && (call.is_none() || attributed.by == call) && (paths.is_empty() || paths.iter().any(is_named)) {
                chosen.entry(&change.path).or_default().push(index);
            }
        }
        for named in self.selection.paths.iter().map(|path| text::to_path(path)) {
            let is_changed = chosen.range(named.as_path()..).next().is_some_and(|(path, _)| path.starts_with(&named));
            let name = text::from_os(history.header.scope.relative(&named));
            ensure!(is_changed || named == history.header.scope.workspace, "there is no such change to {name}");
        }
        Ok(chosen)
    }

    /// Returns the selected paths and, for each that a file was moved to or from, the other end of that move.
    fn paths(&self) -> Vec<PathBuf> {
        let named: Vec<_> = self.selection.paths.iter().map(|path| text::to_path(path)).collect();
        let mut paths = named.clone();
        let is_named = |path: &Path| named.iter().any(|named| path.starts_with(named));
        let changes = if named.is_empty() { Vec::new() } else { report::listed_changes(self.history, self.run) };
        for (from, to) in changes.iter().filter_map(|net| Some((net.from?, net.path))) {
            if is_named(from) != is_named(to) {
                paths.push(if is_named(from) { to.into() } else { from.into() });
            }
        }
        paths
    }

    /// With `or_later`, a verb call that could change nothing stands for the next one that could.
    fn find_call(&self, id: &str, or_later: bool) -> anyhow::Result<usize> {
        let id = id.trim().trim_start_matches('#');
        let calls = &self.history.calls;
        let top = &self.history.header.id;
        let own = || (0..calls.len()).filter(|&call| self.history.is_within(call, self.run));
        let named = |name: &str| own().find(|&call| calls[call].call.id == name);
        let number = |call: usize| calls[call].call.id.rsplit('/').next()?.parse::<u64>().ok();
        let next = || {
            let wanted = id.parse::<u64>().ok().filter(|_| or_later)?;
            own()
                .filter(|&call| calls[call].call.run == self.run && number(call) > Some(wanted))
                .min_by_key(|&call| number(call))
        };
        let found = named(&call_name(top, self.run, id)).or_else(|| named(id)).or_else(next);
        found.with_context(|| format!("run {} has no call {} that could change files", self.run, text::clip(id)))
    }
}
