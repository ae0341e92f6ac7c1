//! Follows the kernel's events about files, and decides which of them can be summed up.

use std::collections::{BTreeMap, BTreeSet};

use agsh_common::event::{Action, Cause, Record};
use agsh_common::rights::Rights;
use agsh_common::run::Class;

use crate::allowance::Allowance;
use crate::directories::{Directories, Place};

/// The most threads of a run that are known to be between the two events of a rename or a link.
const MAX_MOVING: usize = 1024;

#[derive(Default)]
pub struct Summarizer {
    directories: Directories,
    /// By cgroup id.
    runs: BTreeMap<u64, RunState>,
    /// The furthest position in the ring buffer whose event has come ahead of its turn.
    ahead_through: u64,
}

#[derive(Default)]
struct RunState {
    allowance: Allowance,
    /// The threads that are moving or linking a file out of one of the run's directories.
    moving: BTreeSet<u64>,
}

/// A change beneath a directory that its run has made.
pub struct FileChange {
    pub(crate) directory: Place,
    pub(crate) place: Place,
}

impl Summarizer {
    /// Takes the next event of any run, and returns its change if it is to be summed up. Without `may_sum`, it is
    /// neither summed up nor makes a directory new.
    pub fn treat(&mut self, record: &Record, name: &[u8], may_sum: bool) -> Option<FileChange> {
        if !is_bulk(record) {
            return None;
        }
        let run = self.runs.entry(record.cgroup_id()).or_default();
        let may_sum = may_sum && record.cause == Cause::Rules as u8;
        let change = follow(&mut self.directories, &mut run.moving, record, name, may_sum)?;
        (!run.allowance.spares(record.time_nanos)).then_some(change)
    }

    /// Takes an event that is not to be logged, since its run has ended or an earlier broker has logged it.
    pub fn pass_over(&mut self, record: &Record, name: &[u8]) {
        if is_bulk(record) {
            follow(&mut self.directories, &mut BTreeSet::new(), record, name, false);
        }
    }

    /// Returns whether all events before this position have come, and none after it. `is_ahead` says that the first is
    /// not so. Only an event that is in order may be summed up.
    pub fn is_in_order(&mut self, position: u64, is_ahead: bool) -> bool {
        if is_ahead {
            self.ahead_through = self.ahead_through.max(position);
        }
        position > self.ahead_through
    }

    /// Counts an event for the log, exact or a summary, and returns whether its run is within its limit.
    pub fn admits(&mut self, record: &Record) -> bool {
        !is_bulk(record) || self.runs.entry(record.cgroup_id()).or_default().allowance.admits(record.time_nanos)
    }

    /// Takes note that the kernel has dropped events, any of which may have moved a file into a new directory.
    pub fn note_loss(&mut self) {
        self.directories.forget(&Place::EVERYWHERE);
    }

    pub fn forget_run(&mut self, cgroup_id: u64) {
        self.directories.forget_run(cgroup_id);
        self.runs.remove(&cgroup_id);
    }
}

fn is_bulk(record: &Record) -> bool {
    Class::of(record.action, record.flags & Record::DENIED != 0) == Class::Bulk
}

pub(crate) fn is(record: &Record, action: Action) -> bool {
    record.action == action as u8
}

/// Applies an event to the directories, and returns its change if it can be summed up.
fn follow(
    directories: &mut Directories,
    moving: &mut BTreeSet<u64>,
    record: &Record,
    name: &[u8],
    may_sum: bool,
) -> Option<FileChange> {
    let changes = Rights::WRITE | Rights::WRITE_DIR | Rights::REMOVE;
    if record.flags & Record::PATH == 0 || !record.need.intersects(changes) {
        return None;
    }
    let run = record.cgroup_id();
    let thread = record.address.low;
    let was_own = moving.remove(&thread);
    let is_arrival = is(record, Action::RenameTo) || is(record, Action::Link);
    // The other file of an exchange arrives at this name.
    let is_exchange = is(record, Action::RenameFrom) && record.need != Rights::REMOVE;
    let is_cut = record.flags & Record::CUT != 0;
    if is_cut && !(is_arrival || is_exchange) {
        return None;
    }
    let place = if is_cut { Place::EVERYWHERE } else { Place::of(record.detail, name) };
    let around = directories.around(&place).filter(|(directory, _)| **directory != place);
    let is_anothers = around.is_some_and(|(_, maker)| maker != run);
    let own = around.filter(|_| !is_anothers).map(|(directory, _)| directory.clone());
    if is_exchange || (is_arrival && !(was_own && own.is_some())) {
        directories.forget(&place);
        if record.need.contains(Rights::WRITE_DIR) {
            directories.expect_arrival(place, record.time_nanos);
        }
        return None;
    }
    if is_anothers {
        directories.forget(&place);
    }
    let Some(directory) = own else {
        if is(record, Action::Create) && record.need == Rights::WRITE_DIR && may_sum {
            directories.add(place, run, record.time_nanos);
        } else if is(record, Action::RenameFrom) || is(record, Action::Remove) {
            directories.forget(&place);
        }
        return None;
    };
    let is_departure = is(record, Action::RenameFrom) || is(record, Action::LinkFrom);
    if is_departure && thread != 0 && moving.len() < MAX_MOVING {
        moving.insert(thread);
    }
    // A link lets the file be changed under a name that no later event has. git's files tell which commits were made.
    let is_link = is(record, Action::Link) || is(record, Action::LinkFrom);
    (may_sum && !is_link && !place.is_gits()).then_some(FileChange { directory, place })
}
