//! Drops the log's oldest events. The event that says so takes their place as the start of the chain.

mod clock;

use std::collections::{BTreeMap, BTreeSet};

use agsh_api::proto::event::Kind;
use agsh_api::proto::{LiveRun, LogPruned, Unexported};
use agsh_api::render;
use agsh_audit::{Error, Filter, Log};
use agsh_ipc::settings::Retention;
use prost::Message as _;

use crate::broker::Broker;
use crate::log_scan::for_each_event;
use crate::marks;
use crate::retention::clock::{AgeClock, Reading};
use crate::summary::Summary;

const SECOND: i64 = 1_000_000_000;
/// Events that one step drops. Calls wait for its transaction.
const STEP_EVENTS: u64 = 10_000;
/// What a row and its entries in the indexes take besides the event, roughly.
const ROW_BYTES: u64 = 64;
/// A log is cut this fraction below its size, and may pass its age by the second, so that neither takes many small
/// steps.
const SIZE_SLACK: u64 = 10;
const AGE_SLACK: i64 = 100;
/// How often the clock is stored. The next broker counts on from there, or after a reboot makes up what is missing.
const CLOCK_INTERVAL: i64 = 600 * SECOND;

/// How far one step is to go.
#[derive(Clone, Copy)]
enum Goal {
    /// The events up to this one are too old.
    Through(u64),
    Bytes(u64),
}

pub(crate) struct Pruner {
    retention: Retention,
    clock: AgeClock,
    /// Times since boot: when the clock is next stored, and before which no search for old events is needed.
    next_store: i64,
    next_search: i64,
}

impl Pruner {
    /// Must come before this broker logs anything, since the host's clock may be wrong now.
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
            while let excess @ 1.. = broker.log.bytes()?.saturating_sub(limit - limit / SIZE_SLACK)
                && step(broker, Goal::Bytes(excess)).await?
            {}
        }
        let Some(seconds) = self.retention.max_age_seconds else { return Ok(()) };
        self.enforce_age(broker, i64::try_from(seconds).unwrap_or(i64::MAX).saturating_mul(SECOND)).await
    }

    async fn enforce_age(&mut self, broker: &Broker, age: i64) -> Result<(), Error> {
        let (log, now) = (broker.log.clone(), Reading::now());
        let cutoff = self.clock.advance(now).saturating_sub(age);
        if now.since_boot >= self.next_store {
            log.append_with(Vec::new(), self.clock.marks()).await?;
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

/// The last event before `cutoff` that no younger one precedes, if the oldest is more than `slack` before it. An event
/// from the future was logged by a wrong clock, and goes once a later one is old.
fn last_old_event(log: &Log, cutoff: i64, slack: i64, now: i64) -> Result<Option<u64>, Error> {
    let (from_seq, through) = (log.last_pruning()?.through_seq + 1, *log.committed().borrow());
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

/// Returns whether there was anything to drop.
async fn step(broker: &Broker, goal: Goal) -> Result<bool, Error> {
    // In this order, every run that has an event up to there and no end in the log is among these.
    let (log, through) = (broker.log.clone(), *broker.log.committed().borrow());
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
    let warning = (!is_routine).then(|| render::pruning(&pruned));
    broker.log.prune(pruned, spared).await?;
    warning.inspect(|warning| tracing::warn!("retention: {warning}"));
    Ok(true)
}

struct Plan {
    /// The first event of the chain as it is.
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
    let (mut bytes, mut earlier_steps) = (0, 0);
    // What an earlier step spared is always looked at again.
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
    // It may be a live run's, and the next broker must then know that the totals lack it.
    spared.extend(damaged.into_iter().filter(|&seq| seq <= pruned.through_seq && !live.is_empty()));
    pruned.reason = if matches!(goal, Goal::Through(_)) { "age" } else { "size" }.into();
    pruned.live_runs = runs.into_values().map(|summary| summary.totals).collect();
    log.attest(&mut pruned, &spared)?;
    Ok(Some(Plan { from_seq, pruned, spared }))
}
