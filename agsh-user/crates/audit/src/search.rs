//! Reads the log through its search index, and keeps that index up to date.

use agsh_api::proto::Event;
use agsh_base::sync::lock;
use prost::Message as _;

use crate::error::Error;
use crate::filter::Filter;
use crate::index::{Index, SEGMENT_EVENTS, Segment, Step};
use crate::log::{Log, PAGE_BYTES, PAGE_EVENTS};

/// The most segments that one page covers, so that other readers get their turn.
const PAGE_SEGMENTS: usize = 256;

impl Log {
    /// The first `limit` events that pass `filter`, in order.
    pub fn read(&self, filter: &Filter, limit: usize) -> Result<Vec<Event>, Error> {
        let mut cursor = filter.clone();
        let mut events = Vec::new();
        let through = *self.committed().borrow();
        while events.len() < limit && cursor.from_seq <= through {
            events.append(&mut self.page(&mut cursor, through)?);
        }
        events.truncate(limit);
        Ok(events)
    }

    /// Returns one page of the events up to `through` that match `cursor`, and advances `cursor` past all that were
    /// looked at. The page can be empty before the end. `through` must already be committed, or events would be skipped.
    pub fn page(&self, cursor: &mut Filter, through: u64) -> Result<Vec<Event>, Error> {
        if !cursor.needs_search() {
            return self.scan(cursor, through);
        }
        let mut events = Vec::new();
        for _ in 0..PAGE_SEGMENTS {
            if !events.is_empty() || cursor.from_seq > through {
                break;
            }
            match self.with_index(false, |index| index.plan(cursor)).unwrap_or(Step::Scan { through }) {
                Step::Scan { through: last } => events = self.scan(cursor, last.min(through))?,
                Step::Fetch { seqs, through: last } => {
                    let mut bytes = 0;
                    let mut next = last.min(through).saturating_add(1);
                    for &seq in seqs.range(..next) {
                        let found = self.event(seq);
                        // The next call reports an error, after the good events.
                        if events.len() == PAGE_EVENTS || bytes >= PAGE_BYTES || (found.is_err() && !events.is_empty())
                        {
                            next = seq;
                            break;
                        }
                        events.extend(found?.inspect(|event| bytes += event.encoded_len()));
                    }
                    cursor.from_seq = next;
                }
            }
            events.retain(|event| cursor.matches(event));
        }
        Ok(events)
    }

    /// Indexes the next whole segment, and drops those that retention has pruned. Returns whether there may be more.
    /// `next` is the caller's to keep between calls, and starts at zero.
    pub fn extend_index(&self, next: &mut u64) -> Result<bool, Error> {
        if Segment::last_seq(*next) > *self.committed().borrow() || self.is_unwritable() {
            return Ok(false);
        }
        let first_kept = self.last_pruning()?.through_seq.saturating_add(1) / SEGMENT_EVENTS;
        let prepare = |index: &Index| {
            if let Some(last) = first_kept.checked_sub(1) {
                index.remove(0, last)?;
            }
            index.last()
        };
        let Some(last) = self.with_index(true, prepare) else { return Ok(false) };
        *next = last.map_or(0, |(id, _)| id + 1).max(first_kept).max(*next);
        let through = Segment::last_seq(*next);
        if through > *self.committed().borrow() {
            return Ok(false);
        }
        let mut segment = Segment::new(*next);
        let mut cursor = Filter { from_seq: segment.id * SEGMENT_EVENTS, ..Filter::default() };
        // A segment with a damaged event stays out of the index, so that each search reports that event.
        *next += 1;
        while cursor.from_seq <= through {
            self.scan(&mut cursor, through)?.into_iter().for_each(|event| segment.add(event));
        }
        if self.with_index(true, |index| index.insert(segment)).is_none() {
            *next = 0;
            return Ok(false);
        }
        Ok(true)
    }

    /// Returns `None` if there is no index, or if it fails. One that fails is deleted, and later made again.
    fn with_index<T>(&self, may_create: bool, work: impl FnOnce(&Index) -> rusqlite::Result<T>) -> Option<T> {
        let path = self.index_path();
        let mut slot = lock(self.index());
        if slot.is_none() && (may_create || path.exists()) {
            *slot = Index::open(&path, |seq| Some(self.event(seq).ok()??.hash));
        }
        let result = work(slot.as_ref()?);
        if let Err(error) = &result {
            tracing::warn!("deleting the search index, so searches are slow until it is made again: {error}");
            *slot = None;
            Index::delete(&path);
        }
        result.ok()
    }
}
