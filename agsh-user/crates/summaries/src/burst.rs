//! Collects the changes of one batch into bursts, each of which becomes one event.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt as _;
use std::path::Path;

use agsh_api::proto::ChangeSummary;
use agsh_common::event::{Action, Record};
use agsh_common::rights::Rights;
use agsh_jobs::changes::{REBUILDABLE, fingerprint};

use crate::directories::Place;
use crate::summarizer::{FileChange, is};

/// All changes of a burst are taken to be as old as its first, so it must be short.
const MAX_NANOS: u64 = 100_000_000;

/// What one process has done beneath one directory, with no other process's change there in between.
pub struct Burst<'a> {
    first: Record,
    first_name: &'a [u8],
    directory: Place,
    changes: Vec<(u8, Place)>,
}

/// The bursts of one batch. `T` is what the caller needs in order to log one.
pub struct Bursts<'a, T> {
    all: Vec<(Burst<'a>, T)>,
    /// The index of each directory's latest burst.
    latest: BTreeMap<Place, usize>,
}

impl<T> Default for Bursts<'_, T> {
    fn default() -> Self {
        Self { all: Vec::new(), latest: BTreeMap::new() }
    }
}

impl<'a, T> Bursts<'a, T> {
    /// Calls `begin` if the change starts a new burst, and drops the change if that returns `None`.
    pub fn add(&mut self, record: &Record, name: &'a [u8], change: FileChange, begin: impl FnOnce() -> Option<T>) {
        let FileChange { directory, place } = change;
        let actor = |record: &Record| (record.run, record.pid, record.origin, record.command);
        if let Some((burst, _)) = self.latest.get(&directory).and_then(|&index| self.all.get_mut(index))
            && actor(&burst.first) == actor(record)
            && record.time_nanos.abs_diff(burst.first.time_nanos) < MAX_NANOS
        {
            burst.changes.push((record.action, place));
            return;
        }
        let Some(for_caller) = begin() else { return };
        self.latest.insert(directory.clone(), self.all.len());
        let burst = Burst { first: *record, first_name: name, directory, changes: vec![(record.action, place)] };
        self.all.push((burst, for_caller));
    }

    /// Takes note of an exact event. It ends the bursts whose later changes must not seem to come before it: those of
    /// a process that starts another program, and those of other processes in the directory of its file.
    pub fn interrupt(&mut self, record: &Record, name: &[u8]) {
        if self.latest.is_empty() || record.flags & (Record::PATH | Record::DENIED) != Record::PATH {
            return;
        }
        let place = Place::of(record.detail, name);
        self.latest.retain(|directory, index| {
            let is_same_process = self.all[*index].0.first.pid == record.pid;
            if is_same_process { !is(record, Action::Exec) } else { !directory.holds(&place) }
        });
    }

    /// Returns them in the order of their first changes.
    pub fn into_vec(self) -> Vec<(Burst<'a>, T)> {
        self.all
    }
}

impl<'a> Burst<'a> {
    /// A burst of one change is logged as that change.
    pub fn is_single(&self) -> bool {
        self.changes.len() == 1
    }

    /// Returns the record and the name that say who acted, and on what: the directory, or else the single change.
    pub fn record(&self) -> (Record, &'a [u8]) {
        if self.is_single() {
            return (self.first, self.first_name);
        }
        let name = &self.first_name[self.first_name.len() - self.directory.path_len()..];
        (Record { action: Action::Create as u8, need: Rights::WRITE_DIR, ..self.first }, name)
    }

    /// `in_workspace` is the directory's path within the workspace, if it is there. A path within the directory gets
    /// no fingerprint if it `is_secret`, since a reader could test guesses against that.
    pub fn summary(&self, in_workspace: Option<&Path>, is_secret: impl Fn(&[u8]) -> bool) -> ChangeSummary {
        let is_rebuildable = |name: &[u8]| REBUILDABLE.iter().any(|known| known.as_bytes() == name);
        let is_left_out = in_workspace.is_some_and(|path| path.iter().map(OsStr::as_bytes).any(is_rebuildable));
        let mut summary = ChangeSummary::default();
        for (action, place) in &self.changes {
            let is = |other: Action| *action == other as u8;
            let is_move = is(Action::RenameFrom) || is(Action::RenameTo);
            summary.created += u32::from(is(Action::Create));
            summary.removed += u32::from(is(Action::Remove));
            summary.moved += u32::from(is(Action::RenameTo));
            summary.changed += u32::from(!is_move && !is(Action::Create) && !is(Action::Remove));
            let inside = place.inside(&self.directory);
            let mut parents = inside.rsplit(|&byte| byte == b'/').skip(1);
            if !(is_left_out || (in_workspace.is_some() && parents.any(is_rebuildable)) || is_secret(inside)) {
                let paths = if is_move { &mut summary.moved_paths } else { &mut summary.paths };
                paths.push(fingerprint(inside));
            }
        }
        for paths in [&mut summary.paths, &mut summary.moved_paths] {
            paths.sort_unstable();
            paths.dedup();
        }
        summary
    }
}
