//! Chooses which events of the ring buffer go into a batch. Events are sent in order, except that those of a run that
//! someone is waiting for are sent ahead. So one run's flood of events delays no other run.

use std::collections::{BTreeMap, BTreeSet};

use agsh_common::event::Record;
use agsh_ipc::batch::{Batch, RawEvent};
use agsh_sys::ring::Ring;
use zerocopy::FromBytes as _;

/// How many events a batch has in order. Together with [`MAX_AHEAD`], this keeps a batch under the size limit of a
/// message even if every event has a name of the greatest length.
const MAX_IN_ORDER: usize = 1024;
/// How many of those events may be denials. The broker takes far longer to explain a denial than any other event, and a
/// waiting client must first wait for the batch that is in progress.
const MAX_DENIALS_IN_ORDER: usize = 128;
/// How many events a batch has out of order.
const MAX_AHEAD: usize = 256;

/// Tracks which events the current broker has been sent.
#[derive(Default)]
pub(crate) struct Selection {
    /// Every event up to this position has been sent.
    in_order: u64,
    /// By a run's cgroup id, a later position up to which that run's events have been sent.
    ahead: BTreeMap<u64, u64>,
}

/// The events that have not been freed, as [`Ring::read`] presents them. Tests supply their own.
pub(crate) trait Source {
    fn read(&mut self, visit: impl FnMut(u64, &[u8]) -> bool) -> u64;
}

impl Source for Ring {
    fn read(&mut self, visit: impl FnMut(u64, &[u8]) -> bool) -> u64 {
        Ring::read(self, visit)
    }
}

impl Selection {
    /// Whether every event up to `position` has been sent. With a cgroup id in `run`, only that run's events count.
    pub(crate) fn has_reached(&self, run: Option<u64>, position: u64) -> bool {
        self.in_order >= position || run.and_then(|run| self.ahead.get(&run)).is_some_and(|&sent| sent >= position)
    }

    /// Adds events to `batch`, and returns the position up to which the ring can be freed once they are logged.
    pub(crate) fn fill(&mut self, ring: &mut impl Source, awaited: &BTreeSet<u64>, batch: &mut Batch) -> u64 {
        let mut denials = 0;
        let mut is_full = false;
        self.in_order = ring.read(|position, bytes| {
            if let Some((record, event)) = parse(position, bytes)
                && self.ahead.get(&record.cgroup_id()).is_none_or(|&sent| sent < position)
            {
                denials += usize::from(record.flags & Record::DENIED != 0);
                batch.events.push(event());
            }
            is_full = batch.events.len() == MAX_IN_ORDER || denials == MAX_DENIALS_IN_ORDER;
            !is_full
        });
        self.ahead.retain(|_, sent| *sent > self.in_order);
        if is_full && !awaited.is_empty() {
            self.read_ahead(ring, awaited, batch);
        }
        self.in_order
    }

    /// Adds the later events of the `awaited` runs to `batch.ahead`.
    fn read_ahead(&mut self, ring: &mut impl Source, awaited: &BTreeSet<u64>, batch: &mut Batch) {
        let mut waiting: BTreeMap<u64, Vec<RawEvent>> = awaited.iter().map(|&run| (run, Vec::new())).collect();
        let end = ring.read(|position, bytes| {
            if let Some((record, event)) = parse(position, bytes)
                && let Some(events) = waiting.get_mut(&record.cgroup_id())
                && events.len() <= MAX_AHEAD
                && !self.has_reached(Some(record.cgroup_id()), position)
            {
                events.push(event());
            }
            true
        });
        // A run that floods may be awaited too, so the runs with the fewest events go first.
        let mut waiting: Vec<_> = waiting.into_iter().collect();
        waiting.sort_by_key(|(_, events)| events.len());
        for (run, mut events) in waiting {
            let room = MAX_AHEAD - batch.ahead.len();
            let is_all = events.len() <= room;
            events.truncate(room);
            if is_all {
                self.ahead.insert(run, end);
            } else if let Some(last) = events.last() {
                self.ahead.insert(run, last.position);
            }
            batch.ahead.append(&mut events);
        }
    }
}

/// Returns an event's record, and a function that copies the record and its name. The bytes after the name are left
/// out, since the programs never wrote them.
fn parse(position: u64, bytes: &[u8]) -> Option<(&Record, impl FnOnce() -> RawEvent)> {
    let (record, _) = Record::ref_from_prefix(bytes).ok()?;
    let len = bytes.len().min(size_of::<Record>() + usize::from(record.name_len));
    Some((record, move || RawEvent { position, bytes: bytes[..len].to_vec().into() }))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use zerocopy::{FromZeros as _, IntoBytes as _};

    use super::*;

    /// A ring buffer with one denial for each item of `runs`. The first is at position 1.
    struct Denials {
        runs: Vec<u64>,
        freed: u64,
    }

    impl Source for Denials {
        fn read(&mut self, mut visit: impl FnMut(u64, &[u8]) -> bool) -> u64 {
            for (position, &run) in (1..).zip(&self.runs).skip_while(|(position, _)| *position <= self.freed) {
                if !visit(position, Record { run, flags: Record::DENIED, ..Record::new_zeroed() }.as_bytes()) {
                    return position;
                }
            }
            self.runs.len() as u64
        }
    }

    fn next(selection: &mut Selection, ring: &mut Denials, awaited: &BTreeSet<u64>) -> Vec<u64> {
        let mut batch = Batch::default();
        ring.freed = selection.fill(ring, awaited, &mut batch);
        batch.events.iter().chain(&batch.ahead).map(|event| event.position).collect()
    }

    #[test]
    fn an_awaited_run_is_in_the_next_batch_however_many_floods_are_awaited_too() {
        let runs = (0..9000).map(|index| index % 3).chain([7, 7]).collect();
        let mut selection = Selection::default();
        let mut ring = Denials { runs, freed: 0 };
        let sent = next(&mut selection, &mut ring, &[0, 1, 2, 7].into());
        assert!(sent.contains(&9001) && sent.contains(&9002));
        assert_eq!([Some(7), Some(0), None].map(|run| selection.has_reached(run, 9002)), [true, false, false]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn each_event_is_sent_once_and_each_runs_in_order(
            runs in prop::collection::vec(0..4u64, 0..2000),
            awaited in prop::collection::vec(prop::collection::btree_set(0..4u64, 0..4), 1..8),
        ) {
            let mut selection = Selection::default();
            let mut ring = Denials { runs: runs.clone(), freed: 0 };
            let mut sent = Vec::new();
            for awaited in awaited.iter().cycle() {
                sent.extend(next(&mut selection, &mut ring, awaited));
                for (position, &run) in (1..).zip(&runs) {
                    prop_assert!(
                        position % 97 != 0 || selection.has_reached(Some(run), position) == sent.contains(&position)
                    );
                }
                if ring.freed == runs.len() as u64 {
                    break;
                }
            }
            let run_at = |position: &u64| runs[usize::try_from(*position).unwrap() - 1];
            let mut expected: Vec<_> = (1..=runs.len() as u64).collect();
            expected.sort_by_key(run_at);
            sent.sort_by_key(run_at);
            prop_assert_eq!(sent, expected);
        }
    }
}
