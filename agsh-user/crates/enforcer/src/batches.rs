//! Builds the batches in which the enforcer reports to the broker.
//!
//! The broker has at most one unacknowledged batch. Events stay in the ring buffer, and ended runs stay known, until
//! their batch is acknowledged. So if the broker dies, the next one is sent all that is not in the log.

use std::os::fd::{AsFd as _, BorrowedFd};
use std::sync::mpsc;
use std::time::Duration;

use agsh_base::home::Home;
use agsh_bpf::{EventRing, Kernel};
use agsh_ipc::batch::{Answer, Batch, BatchKind, Counters, HookFault};
use agsh_ipc::run::{RunId, RunRecord, Tier};
use agsh_ipc::signing::SignedHead;
use agsh_policy::{Grant, List};

use crate::outside;
use crate::pacing::Pacing;
use crate::refusals::Refusals;
use crate::selection::Selection;
use crate::watched_run::WatchedRun;

/// Keeps a batch under the size limit of a message even if every run's record is of the largest size.
const MAX_STARTS_PER_BATCH: usize = 4;

#[derive(Default)]
pub(crate) struct Batches {
    /// The ring buffer, once the programs are loaded.
    events: Option<EventRing>,
    selection: Selection,
    pacing: Pacing,
    syncs: Vec<PendingSync>,
    /// The changes to grants that the broker has not been sent yet.
    regranted: Vec<(RunId, Vec<Grant>)>,
    floors: Vec<(RunId, Vec<List>)>,
    pub refusals: Refusals,
    /// The latest signature on the log, until a broker has been sent it.
    pub signed: Option<SignedHead>,
    /// The results of the broker's requests that it has not been sent yet.
    answers: Vec<(u64, Answer)>,
    /// Why the hooks cannot be relied on, for as long as that lasts.
    hook_fault: Option<String>,
    /// The watchdog, if it is waiting for the fault to be logged.
    on_fault_logged: Option<mpsc::Sender<()>>,
    /// Whether a fault has ended since the last batch.
    has_recovered: bool,
    unacknowledged: Option<Unacknowledged>,
}

/// A request of the broker's, which is answered once the events up to `position` in the ring buffer have been sent.
struct PendingSync {
    number: u64,
    /// The run whose events are wanted, or `None` for all runs.
    run: Option<RunId>,
    position: u64,
}

/// What is needed of the last batch in order to act on its acknowledgement.
struct Unacknowledged {
    /// The position up to which the ring buffer can then be freed.
    position: Option<u64>,
    started: Vec<RunId>,
    ended: Vec<RunId>,
    /// How many of the waiting refusals it had.
    refusals: usize,
    has_new_fault: bool,
    /// Whether the broker has said that it cannot log the batch for now.
    is_stalled: bool,
}

/// Whether the next batch has room for the start of every run that the broker does not know yet. If it does not, it
/// holds nothing else, since the broker would drop the events of an unknown run.
pub(crate) fn all_starts_fit(runs: &[WatchedRun]) -> bool {
    runs.iter().filter(|run| !run.is_logged).count() <= MAX_STARTS_PER_BATCH
}

impl Batches {
    pub(crate) fn set_ring(&mut self, events: EventRing) {
        self.pacing = Pacing::of(&events.ring);
        self.events = Some(events);
    }

    /// Returns a descriptor that is readable when there may be events to send, and how long to wait for it at most.
    pub(crate) fn next_events(&self) -> Option<(Duration, BorrowedFd<'_>)> {
        let ring = &self.events.as_ref()?.ring;
        Some(self.pacing.pause(ring).unwrap_or((Duration::MAX, ring.as_fd())))
    }

    /// Whether the events can wait, if there is nothing else to send.
    fn may_hold_events(&self, runs: &[WatchedRun]) -> bool {
        let is_awaited = !self.syncs.is_empty() || runs.iter().any(|run| run.worker.is_none());
        !is_awaited && self.events.as_ref().is_some_and(|events| self.pacing.pause(&events.ring).is_some())
    }

    pub(crate) fn awaits_acknowledgement(&self) -> bool {
        self.unacknowledged.is_some()
    }

    pub(crate) fn add_grant_change(&mut self, record: &RunRecord) {
        self.regranted.push((record.id, record.grants.clone()));
        if !record.added_floor.is_empty() {
            self.floors.push((record.id, record.added_floor.clone()));
        }
    }

    pub(crate) fn add_answer(&mut self, number: u64, result: Answer) {
        self.answers.push((number, result));
    }

    pub(crate) fn add_sync(&mut self, number: u64, run: Option<RunId>) {
        self.syncs.push(PendingSync { number, run, position: self.ring_end() });
    }

    pub(crate) fn begin_hook_fault(&mut self, reason: String, on_logged: mpsc::Sender<()>) {
        self.hook_fault = Some(reason);
        self.on_fault_logged = Some(on_logged);
    }

    pub(crate) fn end_hook_fault(&mut self) {
        self.hook_fault = None;
        self.has_recovered = true;
    }

    pub(crate) fn mark_stalled(&mut self) {
        if let Some(batch) = &mut self.unacknowledged {
            batch.is_stalled = true;
        }
    }

    /// Stops waiting for the acknowledgement of a broker that is gone.
    pub(crate) fn abandon_batch(&mut self) {
        self.unacknowledged = None;
    }

    /// Forgets what the previous broker asked for and was sent, so that a new one is told of every run.
    pub(crate) fn reset_for_new_broker(&mut self, runs: &mut [WatchedRun]) {
        self.syncs.clear();
        self.selection = Selection::default();
        self.regranted.clear();
        self.floors.clear();
        self.answers.clear();
        self.unacknowledged = None;
        for run in runs {
            run.is_logged = false;
            run.sent_counters = Counters::default();
            run.sent_switches = 0;
        }
    }

    /// Returns a batch of only the pending answers, if there are any while the broker cannot log its last batch.
    pub(crate) fn answers_while_stalled(&mut self) -> Option<Batch> {
        let is_stalled = self.unacknowledged.as_ref().is_some_and(|batch| batch.is_stalled);
        if !is_stalled || self.answers.is_empty() {
            return None;
        }
        Some(Batch {
            regranted: std::mem::take(&mut self.regranted),
            answers: std::mem::take(&mut self.answers),
            kind: BatchKind::Answers,
            ..Batch::default()
        })
    }

    /// Builds the next batch, or returns `None` if there is nothing to report. The previous batch must have been
    /// acknowledged. With `is_tick`, the counters of every run are read.
    pub(crate) fn build(
        &mut self,
        runs: &mut [WatchedRun],
        kernel: Option<&Kernel>,
        home: &Home,
        is_tick: bool,
    ) -> Option<Batch> {
        let unlogged = runs.iter().filter(|run| !run.is_logged);
        let started = unlogged.take(MAX_STARTS_PER_BATCH).map(|run| RunRecord::clone(&run.record)).collect();
        let has_all_starts = all_starts_fit(runs);
        let has_new_fault = has_all_starts && self.on_fault_logged.is_some();
        let hook_fault = self.hook_fault.clone().map(|reason| HookFault { reason, is_new: has_new_fault });
        let mut batch = Batch { started, hook_fault, ..Batch::default() };

        let mut position = None;
        if has_all_starts {
            batch.regranted = std::mem::take(&mut self.regranted);
            batch.floors = std::mem::take(&mut self.floors);
            batch.refused.clone_from(&self.refusals.waiting);
            batch.signed = self.signed.take();
            batch.answers = std::mem::take(&mut self.answers);
            if !is_tick && !has_new_fault && !self.has_recovered && is_empty(&batch) && self.may_hold_events(runs) {
                return None;
            }
            self.mark_end_positions(runs);
            position = self.add_events(&mut batch, runs);
            // This comes after the events, so that no denial is sent before the switch that caused it.
            if let Some(kernel) = kernel {
                batch.thrown = runs.iter_mut().flat_map(|run| run.take_thrown_switches(kernel)).collect();
            }
            let synced = self.answer_syncs(&mut batch, runs);
            let ended = self.ready_to_end(runs);
            for run in runs {
                let id = run.record.id;
                let has_ended = ended.contains(&id);
                let is_synced = synced.contains(&Some(id)) || synced.contains(&None);
                if (is_tick || has_ended || is_synced)
                    && let Some(counters) = run.take_changed_counters(kernel)
                {
                    batch.counters.push((id, counters));
                }
                if has_ended {
                    batch.ended.push((id, run.ending(home)));
                }
            }
        }

        if is_empty(&batch) && !has_new_fault && !self.has_recovered {
            // The ring buffer may have held only records that the kernel discarded.
            self.free_ring(position);
            return None;
        }
        self.unacknowledged = Some(Unacknowledged {
            position,
            started: batch.started.iter().map(|record| record.id).collect(),
            ended: batch.ended.iter().map(|(id, _)| *id).collect(),
            refusals: batch.refused.len(),
            has_new_fault,
            is_stalled: false,
        });
        self.has_recovered = false;
        Some(batch)
    }

    /// Acts on the acknowledgement of the last batch: frees its events, and wakes the threads that were waiting for it.
    /// Returns the runs whose ends it logged.
    pub(crate) fn acknowledge(&mut self, runs: &mut [WatchedRun]) -> Vec<RunId> {
        let Some(batch) = self.unacknowledged.take() else { return Vec::new() };
        self.free_ring(batch.position);
        self.refusals.waiting.drain(..batch.refusals);
        for run in runs.iter_mut().filter(|run| batch.started.contains(&run.record.id)) {
            run.is_logged = true;
            if let Some(launch) = run.on_logged.take() {
                let _ = launch.send(Ok(()));
            }
        }
        if batch.has_new_fault
            && let Some(watchdog) = self.on_fault_logged.take()
        {
            let _ = watchdog.send(());
        }
        batch.ended
    }

    /// Notes where the ring buffer ends, for each run that has ended since the last batch.
    fn mark_end_positions(&self, runs: &mut [WatchedRun]) {
        let end = self.ring_end();
        for run in runs.iter_mut().filter(|run| run.worker.is_none()) {
            // While the ring buffer cannot be read, a run must stay known, or its last events would belong to no run.
            if run.record.tier == Tier::Bpf && self.events.is_none() {
                continue;
            }
            run.end_position.get_or_insert(end);
        }
    }

    /// Adds the next events. Returns the position up to which the ring buffer can be freed once they are logged.
    fn add_events(&mut self, batch: &mut Batch, runs: &[WatchedRun]) -> Option<u64> {
        let events = self.events.as_mut()?;
        let is_awaited = |run: &&WatchedRun| {
            run.end_position.is_some() || self.syncs.iter().any(|sync| sync.run == Some(run.record.id))
        };
        let awaited = runs.iter().filter(is_awaited).filter_map(|run| run.record.cgroup_id).collect();
        batch.ring = events.identity;
        let position = self.selection.fill(&mut events.ring, &awaited, batch);
        if !batch.events.is_empty() {
            self.pacing.note_sent();
        }
        for event in &batch.events {
            outside::point_to_agsh(event);
        }
        Some(position)
    }

    /// Answers each sync request whose events have all been sent. Returns the `run` of each of those requests.
    fn answer_syncs(&mut self, batch: &mut Batch, runs: &[WatchedRun]) -> Vec<Option<RunId>> {
        let is_complete = |sync: &mut PendingSync| match sync.run {
            Some(id) => {
                let run = runs.iter().find(|run| run.record.id == id);
                run.is_none_or(|run| has_sent_events(&self.selection, run, sync.position))
            }
            None => self.selection.has_reached(None, sync.position),
        };
        let mut synced = Vec::new();
        for sync in self.syncs.extract_if(.., is_complete) {
            batch.answers.push((sync.number, Ok(String::new())));
            synced.push(sync.run);
        }
        synced
    }

    /// Returns the ended runs whose end can be reported. That comes after all of a run's events, and after the ends of
    /// its children are in the log.
    fn ready_to_end(&self, runs: &[WatchedRun]) -> Vec<RunId> {
        let is_ready = |run: &&WatchedRun| {
            run.end_position.is_some_and(|position| has_sent_events(&self.selection, run, position))
                && runs.iter().all(|other| other.record.parent_id() != Some(run.record.id))
        };
        runs.iter().filter(is_ready).map(|run| run.record.id).collect()
    }

    fn ring_end(&self) -> u64 {
        self.events.as_ref().map_or(0, |events| events.ring.end())
    }

    fn free_ring(&mut self, position: Option<u64>) {
        if let Some(events) = &mut self.events
            && let Some(position) = position
        {
            events.ring.free(position);
        }
    }
}

/// Whether all events of `run` up to `position` have been sent. A run without a cgroup has none in the ring buffer.
fn has_sent_events(selection: &Selection, run: &WatchedRun, position: u64) -> bool {
    run.record.cgroup_id.is_none() || selection.has_reached(run.record.cgroup_id, position)
}

fn is_empty(batch: &Batch) -> bool {
    batch.started.is_empty()
        && batch.events.is_empty()
        && batch.thrown.is_empty()
        && batch.counters.is_empty()
        && batch.ended.is_empty()
        && batch.regranted.is_empty()
        && batch.floors.is_empty()
        && batch.refused.is_empty()
        && batch.signed.is_none()
        && batch.answers.is_empty()
}
