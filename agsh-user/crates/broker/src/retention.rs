//! Prunes the log's oldest events. The `log_pruned` event that records this becomes the start of the hash chain.

use std::collections::{BTreeMap, BTreeSet};

use agsh_api::proto::event::Kind;
use agsh_api::proto::{LiveRun, LogPruned, Unexported};
use agsh_api::render;
use agsh_audit::{Error, Filter, Log};
use agsh_ipc::settings::Retention;
use agsh_stores::age_clock::{AgeClock, Reading};
use prost::Message as _;

use crate::broker::Broker;
use crate::log_scan::for_each_event;
use crate::marks;
use crate::summary::Summary;

const SECOND: i64 = 1_000_000_000;
/// How many events one step prunes. Calls wait for the step's transaction, so it must be short.
const STEP_EVENTS: u64 = 10_000;
/// The approximate overhead of an event's row and index entries.
const ROW_BYTES: u64 = 64;
/// The log is pruned to 1/`SIZE_SLACK` below its size limit, and may exceed its age limit by 1/`AGE_SLACK`, so that
/// neither limit causes many small steps.
const SIZE_SLACK: u64 = 10;
const AGE_SLACK: i64 = 100;
/// How often the age clock is stored. The next broker continues from the stored value or, after a reboot, catches up.
const CLOCK_INTERVAL: i64 = 600 * SECOND;

/// How far pruning should go.
#[derive(Clone, Copy)]
enum Goal {
    /// Prune the events up to this sequence number, which are too old.
    Through(u64),
    /// Free this many bytes.
    Bytes(u64),
}

pub(crate) struct Pruner {
    retention: Retention,
    clock: AgeClock,
    /// When the age clock is next stored. This and `next_search` are on the boot clock.
    next_store: i64,
    /// No search for old events is needed before this time.
    next_search: i64,
}

impl Pruner {
    /// Call this before the broker logs anything. It may read the time of the log's last event, and the wall clock may
    /// be wrong at present.
    pub(crate) fn new(log: &Log, retention: Retention) -> Result<Self, Error> {
        let clock = AgeClock::from_marks(&log.marks(marks::CLOCK)?).unwrap_or_else(|| {
            let last = log.event(*log.committed().borrow()).ok().flatten();
            AgeClock::starting_at(last.map_or(i64::MAX, |last| last.time_unix_nano), Reading::now())
        });
        Ok(Self { retention, clock, next_store: 0, next_search: 0 })
    }

    pub(crate) async fn enforce(&mut self, broker: &Broker) -> Result<(), Error> {
        if let Some(limit) = self.retention.max_bytes
            && broker.log.bytes()? > limit
        {
            let target = limit - limit / SIZE_SLACK;
            loop {
                let excess = broker.log.bytes()?.saturating_sub(target);
                if excess == 0 || !step(broker, Goal::Bytes(excess)).await? {
                    break;
                }
            }
        }
        let Some(seconds) = self.retention.max_age_seconds else { return Ok(()) };
        self.enforce_age(broker, i64::try_from(seconds).unwrap_or(i64::MAX).saturating_mul(SECOND)).await
    }

    async fn enforce_age(&mut self, broker: &Broker, age: i64) -> Result<(), Error> {
        let log = broker.log.clone();
        let now = Reading::now();
        let cutoff = self.clock.advance(now).saturating_sub(age);
        if now.since_boot >= self.next_store {
            log.append_with(Vec::new(), self.clock.marks(marks::CLOCK)).await?;
            self.next_store = now.since_boot + CLOCK_INTERVAL;
        }
        if now.since_boot < self.next_search {
            return Ok(());
        }
        let slack = age / AGE_SLACK;
        if let Some(through) = run_blocking(move || last_old_event(&log, cutoff, slack, now.wall)).await? {
            while step(broker, Goal::Through(through)).await? {}
        }
        self.next_search = now.since_boot.saturating_add((slack / 2).min(CLOCK_INTERVAL));
        Ok(())
    }
}

async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T, Error> + Send + 'static) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(|cause| Error::Write(cause.to_string()))?
}

/// Returns the last event before `cutoff` that no younger event precedes, provided that the oldest event is more than
/// `slack` before `cutoff`. An event with a future time was logged by a wrong clock, and is pruned once a later event
/// is old.
fn last_old_event(log: &Log, cutoff: i64, slack: i64, now: i64) -> Result<Option<u64>, Error> {
    let from_seq = log.last_pruning()?.through_seq + 1;
    let through = *log.committed().borrow();
    let mut last = None;
    for_each_event(log, Filter { from_seq, ..Filter::default() }, through, |event| {
        let limit = if last.is_some() { cutoff } else { cutoff.saturating_sub(slack) };
        if event.time_unix_nano < limit {
            last = Some(event.seq);
        }
        event.time_unix_nano < limit || event.time_unix_nano > now
    })?;
    Ok(last)
}

/// Prunes one batch of events. Returns whether there were any to prune.
async fn step(broker: &Broker, goal: Goal) -> Result<bool, Error> {
    // `through` is read before the live runs. So every run with an event up to there, and no logged end, is in `live`.
    let log = broker.log.clone();
    let through = *log.committed().borrow();
    let live = broker.runs.live().iter().map(|run| run.record().id.to_string()).collect();
    let Some(Plan { from_seq, mut pruned, spared }) = run_blocking(move || plan(&log, goal, through, &live)).await?
    else {
        return Ok(false);
    };
    let behind = broker
        .exporters
        .statuses()
        .into_iter()
        .map(|exporter| Unexported { exporter: exporter.name, from_seq: from_seq.max(exporter.exported_seq + 1) });
    pruned.unexported = behind.filter(|exporter| exporter.from_seq <= pruned.through_seq).collect();
    let is_routine = pruned.unexported.is_empty() && pruned.problem.is_empty();
    let warning = if is_routine { None } else { Some(render::pruning(&pruned)) };
    broker.log.prune(pruned, spared).await?;
    if let Some(warning) = warning {
        tracing::warn!("retention: {warning}");
    }
    Ok(true)
}

struct Plan {
    /// The first event of the hash chain before this step.
    from_seq: u64,
    pruned: LogPruned,
    spared: BTreeSet<u64>,
}

fn plan(log: &Log, goal: Goal, through: u64, live: &BTreeSet<String>) -> Result<Option<Plan>, Error> {
    let before = log.last_pruning()?;
    let runs = before.live_runs.into_iter().filter(|run| live.contains(&run.run_id));
    let mut runs: BTreeMap<_, _> = runs.map(|run| (run.run_id.clone(), Summary::new(run))).collect();
    let from_seq = before.through_seq + 1;
    let mut pruned =
        LogPruned { through_seq: before.through_seq, through_hash: before.through_hash, ..LogPruned::default() };
    let mut bytes = 0;
    let mut earlier_steps = 0;
    // The scan starts at the beginning, so that the events that earlier steps spared are reconsidered.
    let damaged = for_each_event(log, Filter::default(), through, |event| {
        let is_far_enough = match goal {
            Goal::Through(last) => event.seq > last,
            Goal::Bytes(excess) => bytes >= excess,
        };
        if event.seq >= from_seq && (is_far_enough || pruned.events >= STEP_EVENTS) {
            return false;
        }
        pruned.through_seq = pruned.through_seq.max(event.seq);
        pruned.events += 1;
        earlier_steps += u64::from(matches!(event.kind, Some(Kind::LogPruned(_))));
        if live.contains(&event.run_id) {
            let new = || Summary::new(LiveRun { run_id: event.run_id.clone(), ..LiveRun::default() });
            let summary = runs.entry(event.run_id.clone()).or_insert_with(new);
            pruned.events += summary.kept.len() as u64;
            summary.add(event);
            pruned.events -= summary.kept.len() as u64;
            if summary.kept.contains(&event.seq) {
                return true;
            }
        }
        bytes += event.encoded_len() as u64 + ROW_BYTES;
        true
    })?;
    if pruned.events == earlier_steps {
        return Ok(None);
    }
    let mut spared: BTreeSet<_> = runs.values().flat_map(|summary| &summary.kept).copied().collect();
    // A damaged event may belong to a live run. It is spared so that the next broker knows that the totals are
    // incomplete.
    if !live.is_empty() {
        spared.extend(damaged.into_iter().filter(|&seq| seq <= pruned.through_seq));
    }
    pruned.reason = if matches!(goal, Goal::Through(_)) { "age" } else { "size" }.into();
    pruned.live_runs = runs.into_values().map(|summary| summary.totals).collect();
    log.attest(&mut pruned, &spared)?;
    Ok(Some(Plan { from_seq, pruned, spared }))
}
