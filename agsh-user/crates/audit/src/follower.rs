//! Reads the log in order while retention cuts it, and says what was cut before it could be read.

use agsh_api::proto::event::Kind;
use agsh_api::proto::{Event, EventsMissed};
use agsh_sys::clock;

use crate::error::Error;
use crate::log::{Filter, Log};

#[derive(Clone)]
pub struct Follower {
    filter: Filter,
    /// Until its first read. A reader that asks for the log from its start misses nothing that was cut before it came.
    starts_at_oldest_kept: bool,
    /// What was cut up to here was either not asked for, or has been told.
    accounted_through: u64,
    /// The first event that it could not read, until that is told.
    missed_from: Option<u64>,
}

impl Follower {
    pub fn new(filter: Filter) -> Self {
        Self { starts_at_oldest_kept: filter.from_seq <= 1, accounted_through: 0, missed_from: None, filter }
    }

    /// One that is not told of what was cut before its first read.
    pub fn from_oldest_kept(filter: Filter) -> Self {
        Self { starts_at_oldest_kept: true, ..Self::new(filter) }
    }

    pub fn has_read(&self, through: u64) -> bool {
        self.filter.from_seq > through && self.missed_from.is_none()
    }

    /// Goes on after an event that cannot be read.
    pub fn pass_over(&mut self, seq: u64) {
        self.filter.from_seq = seq.saturating_add(1);
    }

    /// As [`Log::page`]. An `events_missed` stands for those that retention has dropped, after the few that it spared.
    pub fn page(&mut self, log: &Log, through: u64) -> Result<Vec<Event>, Error> {
        if std::mem::take(&mut self.starts_at_oldest_kept) {
            self.accounted_through = log.last_pruning()?.through_seq;
        }
        let (from_seq, mut moved) = (self.filter.from_seq, self.filter.clone());
        let page = log.page(&mut moved, through)?;
        // Asked after the read, so that no cut can have come between the question and the read.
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
            (self.missed_from, self.accounted_through) = (None, pruned_through);
        }
        Ok(page)
    }
}
