//! Logs the enforcer's batches. Each is one transaction, together with marks of how far it got, so a batch
//! that is repeated after a crash adds nothing twice.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use agsh_common::event::Record;
use tokio::sync::{mpsc, oneshot, watch};
use zerocopy::FromBytes as _;

use super::Broker;
use super::explain::{Explained, explain, is_about_a_staged_file};
use super::run::Run;
use crate::budget::Budget;
use crate::enforcer::messages::{Batch, Change, FromBroker, RawEvent, RunId, Tally};
use crate::error::{Doing as _, Result, lock};
use crate::proto::event::Kind;
use crate::proto::{self, Event};
use crate::verbs::{Context, Observation, Witness};
use crate::worker::messages::{Ending, Limit, Reason};

const RING_MARK: &str = "ring";
const POSITION_MARK: &str = "ring.position";
/// How long one user's events in a batch may hold everyone's up. Ordinary ones take a hundredth of this.
const EXPLAINING_FOR_A_USER: Duration = Duration::from_secs(3);
/// How long a call waits for the kernel's events before it answers without them.
const SYNC_TIMEOUT: Duration = Duration::from_secs(10);

/// The broker's side of the line to the enforcer.
pub struct Line {
    pub outbox: mpsc::UnboundedSender<FromBroker>,
    /// The numbers of the last request to sync, and of the last that was answered.
    asked: std::sync::Mutex<u64>,
    answered: watch::Sender<u64>,
    regrants: std::sync::Mutex<BTreeMap<u64, oneshot::Sender<Result<(), String>>>>,
}

impl Line {
    pub fn new(outbox: mpsc::UnboundedSender<FromBroker>) -> Self {
        Self {
            outbox,
            asked: std::sync::Mutex::new(0),
            answered: watch::Sender::new(0),
            regrants: std::sync::Mutex::default(),
        }
    }

    /// Returns once the kernel has the change, and the runs that it touches know of it.
    pub async fn regrant(&self, run: RunId, change: Change) -> Result<(), String> {
        // Random, so that the answer to an earlier broker is not taken for it.
        let (number, (answer, answered)) = (getrandom::u64().map_err(|error| error.to_string())?, oneshot::channel());
        lock(&self.regrants).insert(number, answer);
        let _ = self.outbox.send(FromBroker::Regrant { number, run, change });
        answered.await.map_err(|_| "the enforcer has stopped")?
    }

    /// Returns once all that the kernel has reported so far is in the log, with the tally of `run` or of all.
    pub async fn catch_up(&self, run: Option<RunId>) {
        // Sent under the lock, so that the numbers arrive in order.
        let number = {
            let mut asked = lock(&self.asked);
            *asked += 1;
            let Ok(()) = self.outbox.send(FromBroker::Sync { number: *asked, run }) else { return };
            *asked
        };
        let mut answered = self.answered.subscribe();
        let _ = tokio::time::timeout(SYNC_TIMEOUT, answered.wait_for(|&answered| answered >= number)).await;
    }
}

#[tonic::async_trait]
impl Witness for Line {
    async fn catch_up_with(&self, run: RunId) {
        self.catch_up(Some(run)).await;
    }
}

/// One batch on its way into the log.
#[derive(Default)]
struct Entry {
    events: Vec<Event>,
    marks: Vec<(String, Option<u64>)>,
}

pub async fn take(broker: &Arc<Broker>, batch: Batch) -> Result<()> {
    let (mut entry, mut started) = (Entry::default(), Vec::new());
    for record in batch.started {
        let (record, disowned) = broker.vet_agent(record);
        let manifest = broker.manifests.describe(&record.sealed)?;
        let run = Run::new(record, &manifest, broker)?;
        super::outlet::serve(broker, &run);
        entry.events.extend(run.resume(&broker.log, &manifest.redacted)?);
        entry.events.extend(disowned.map(|kind| run.event(kind)));
        entry.events.extend(broker.restore_pause(&run)?);
        entry.events.extend(run.resume_requests(&broker.log)?);
        for ((name, bygone), budget) in BYGONE.into_iter().zip(&run.bygone).zip(run.budgets()) {
            let spent = mark(broker, &counter_mark(&run, name))?;
            bygone.store(spent, Ordering::Relaxed);
            budget.restore(spent);
        }
        lock(&broker.runs).insert(run.record().id, Arc::clone(&run));
        started.push(run);
    }
    for (id, grants) in batch.regranted {
        lock(&broker.runs).get(&id).cloned().into_iter().for_each(|run| run.set_grants(grants.clone()));
    }
    add_kernel_events(broker, batch.ring, &batch.events, &mut entry)?;
    let live = |id: &RunId| lock(&broker.runs).get(id).cloned();
    for (run, tally) in batch.tallies.iter().filter_map(|(id, tally)| Some((live(id)?, tally))) {
        add_tally(broker, &run, tally, &mut entry)?;
    }
    let ended: Vec<_> = batch.ended.iter().filter_map(|(id, ending)| Some((live(id)?, *ending))).collect();
    for (run, ending) in &ended {
        run.context.services.outlet.close().await;
        add_ending(broker, run, *ending, &mut entry)?;
    }

    // Until this succeeds the enforcer keeps the batch, new runs are refused, and the kernel counts what it loses.
    if !(entry.events.is_empty() && entry.marks.is_empty()) {
        let stalled =
            |error: &crate::audit::Error| drop(broker.line.outbox.send(FromBroker::Stalled(error.to_string())));
        broker.log.insist(entry.events, entry.marks, stalled).await;
    }
    for run in started {
        broker.tend(&run);
        broker.announce_birth(run.record());
    }
    for (number, answer) in batch.answers {
        let _ = lock(&broker.line.regrants).remove(&number).map(|asker| asker.send(answer));
    }
    for (run, _) in ended {
        broker.triggers.note_end(&run);
        lock(&broker.runs).remove(&run.record().id);
        run.ended.send_replace(true);
        broker.close_mailboxes();
    }
    broker.note_hook_fault(batch.hook_fault).await;
    if batch.synced != 0 {
        broker.line.answered.send_replace(batch.synced);
    }
    Ok(())
}

fn mark(broker: &Broker, name: &str) -> Result<u64> {
    Ok(broker.log.mark(name).doing("read the log")?.unwrap_or(0))
}

fn add_kernel_events(broker: &Broker, ring: u64, events: &[RawEvent], entry: &mut Entry) -> Result<()> {
    let Some(last) = events.last() else { return Ok(()) };
    let logged = if mark(broker, RING_MARK)? == ring { mark(broker, POSITION_MARK)? } else { 0 };
    entry.marks.extend([(RING_MARK.into(), Some(ring)), (POSITION_MARK.into(), Some(last.position.max(logged)))]);
    let boot_unix_nano =
        proto::now_unix_nano().saturating_sub_unsigned(Context::now().as_nanos().try_into().unwrap_or(0));
    entry.events.reserve(events.len());
    let mut run: Option<Arc<Run>> = None;
    let mut explaining: BTreeMap<u32, Duration> = BTreeMap::new();
    for raw in events.iter().filter(|raw| raw.position > logged) {
        let Ok((record, name)) = Record::read_from_prefix(&raw.bytes) else { continue };
        let of_record = |run: &crate::enforcer::messages::RunRecord| run.cgroup_id == Some(record.run);
        run = run.filter(|run| of_record(run.record())).or_else(|| broker.find(of_record));
        // The enforcer's own probes are no run.
        let Some(run) = &run else { continue };
        if is_about_a_staged_file(run, &record, name) {
            continue;
        }
        let (spent, clock) = (explaining.entry(run.record().uid).or_default(), Instant::now());
        let explained = explain(run, &record, name, *spent > EXPLAINING_FOR_A_USER);
        *spent += clock.elapsed();
        let kind = match explained {
            Some(Explained::Allowed(allowed)) => Kind::KernelAllowed(allowed),
            Some(Explained::Denied { process, refusal, quiet, recoverable }) => {
                if !quiet {
                    let seen = Observation::Denied { origin: record.origin, refusal: refusal.clone(), recoverable };
                    run.context.observe(Duration::from_nanos(record.time_nanos), seen);
                }
                Kind::KernelDenied(proto::KernelDenied { process: Some(process), denial: Some(refusal.into()), quiet })
            }
            None => {
                let denied = u64::from(record.flags & Record::DENIED != 0);
                Kind::EventsLost(proto::EventsLost { denied, allowed: 1 - denied })
            }
        };
        entry.events.push(Event {
            time_unix_nano: boot_unix_nano.saturating_add_unsigned(record.time_nanos),
            ..run.event(kind)
        });
    }
    Ok(())
}

const BYGONE: [&str; 2] = ["bygone_calls", "bygone_tokens"];
const LOST_DENIED: &str = "lost_denied";
const LOST_ALLOWED: &str = "lost_allowed";

fn counter_mark(run: &Run, counter: &str) -> String {
    format!("run.{}.{counter}", run.record().id)
}

fn add_tally(broker: &Broker, run: &Run, tally: &Tally, entry: &mut Entry) -> Result<()> {
    let mut growth = |counter: &str, total: u64| -> Result<u64> {
        let name = counter_mark(run, counter);
        let growth = total.saturating_sub(mark(broker, &name)?);
        if growth > 0 {
            entry.marks.push((name, Some(total)));
        }
        Ok(growth)
    };
    let (denied, allowed) = (growth(LOST_DENIED, tally.lost_denied)?, growth(LOST_ALLOWED, tally.lost_allowed)?);
    let mut hit = Vec::new();
    for (&limit, &total) in &tally.limits {
        if growth(limit.name(), total)? > 0 {
            hit.push(limit);
        }
    }
    // A run whose end is in the log has lost its marks, and this is the same batch again.
    if has_ended(broker, run)? {
        return Ok(());
    }
    if denied + allowed > 0 {
        run.context.observe(Context::now(), Observation::DenialsLost(denied));
        entry.events.push(run.event(Kind::EventsLost(proto::EventsLost { denied, allowed })));
    }
    entry.events.extend(hit.into_iter().map(|limit| limit_hit(run, limit)));
    Ok(())
}

fn has_ended(broker: &Broker, run: &Run) -> Result<bool> {
    Ok(broker.log.last(&run.record().id.to_string(), "run_ended").doing("read the log")?.is_some())
}

fn add_ending(broker: &Broker, run: &Run, ending: Ending, entry: &mut Entry) -> Result<()> {
    let counters = [LOST_DENIED, LOST_ALLOWED].into_iter().chain(BYGONE).chain(Limit::COUNTED.map(Limit::name));
    entry.marks.extend(counters.map(|counter| (counter_mark(run, counter), None)));
    if has_ended(broker, run)? {
        return Ok(());
    }
    if let Some(parent) = broker.parent_of(run.record()) {
        for ((name, bygone), spent) in BYGONE.into_iter().zip(&parent.bygone).zip(run.budgets().map(Budget::spent)) {
            // A model's server says what was spent, and the log keeps a signed number.
            let total = bygone.load(Ordering::Relaxed).saturating_add(spent).min(i64::MAX.cast_unsigned());
            bygone.store(total, Ordering::Relaxed);
            entry.marks.push((counter_mark(&parent, name), Some(total)));
        }
    }
    entry.events.extend(run.close_requests());
    if ending.reason == Reason::WallTime {
        entry.events.push(limit_hit(run, Limit::WallTime));
    }
    entry.events.push(
        run.event(Kind::RunEnded(proto::RunEnded { reason: ending.reason.name().into(), exit_code: ending.exit_code })),
    );
    Ok(())
}

fn limit_hit(run: &Run, limit: Limit) -> Event {
    let message = limit.explain_with(&run.record().sealed.limits, run.record().default_limits);
    run.context.observe(Context::now(), Observation::LimitHit(message.clone()));
    run.event(Kind::LimitHit(proto::LimitHit { limit: limit.name().into(), message }))
}
