//! Reads the log in order while retention prunes it, and reports events that were pruned before they could be read.

use agsh_api::proto::event::Kind;
use agsh_api::proto::{Event, EventsMissed};
use agsh_sys::clock;

use crate::error::Error;
use crate::filter::Filter;
use crate::log::Log;

#[derive(Clone)]
pub struct Follower {
    filter: Filter,
    /// Whether to ignore what was pruned before the first read, as a reader from the log's start does. The first read
    /// clears it.
    starts_at_oldest_kept: bool,
    /// Pruned events up to this number were either not requested or have been reported.
    accounted_through: u64,
    /// The first event that was pruned before it could be read, until that gap has been reported.
    missed_from: Option<u64>,
}

impl Follower {
    pub fn new(filter: Filter) -> Self {
        Self { starts_at_oldest_kept: filter.from_seq <= 1, accounted_through: 0, missed_from: None, filter }
    }

    /// Creates a follower that does not report events pruned before its first read.
    pub fn from_oldest_kept(filter: Filter) -> Self {
        Self { starts_at_oldest_kept: true, ..Self::new(filter) }
    }

    pub fn has_read(&self, through: u64) -> bool {
        self.filter.from_seq > through && self.missed_from.is_none()
    }

    /// Skips past the event `seq`, which cannot be read.
    pub fn skip_past(&mut self, seq: u64) {
        self.filter.from_seq = seq.saturating_add(1);
    }

    /// Like [`Log::page`], but reports pruned events as one `events_missed`. It comes after any events in the pruned
    /// range that retention kept.
    pub fn page(&mut self, log: &Log, through: u64) -> Result<Vec<Event>, Error> {
        if std::mem::take(&mut self.starts_at_oldest_kept) {
            self.accounted_through = log.last_pruning()?.through_seq;
        }
        let from_seq = self.filter.from_seq;
        let mut moved = self.filter.clone();
        let page = log.page(&mut moved, through)?;
        // Check for pruning after the read. A check before it would miss a pruning that happens in between.
        let unaccounted = self.missed_from.unwrap_or(from_seq.max(self.accounted_through + 1));
        let pruned_through = if unaccounted <= log.prune_watermark() { log.last_pruning()?.through_seq } else { 0 };
        if unaccounted > pruned_through {
            self.filter = moved;
            return Ok(page);
        }
        self.missed_from = Some(unaccounted);
        let mut page = log.page(&mut self.filter, pruned_through)?;
        if self.filter.from_seq > pruned_through {
            page.push(Event {
                seq: pruned_through,
                time_unix_nano: clock::now_unix_nano(),
                uid: self.filter.uid.unwrap_or(0),
                kind: Some(Kind::EventsMissed(EventsMissed { from_seq: unaccounted, through_seq: pruned_through })),
                ..Event::default()
            });
            self.missed_from = None;
            self.accounted_through = pruned_through;
        }
        Ok(page)
    }
}
