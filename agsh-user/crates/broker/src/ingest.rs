//! Logs the enforcer's batches. Each is committed in one transaction with marks that record how far it got, so a batch
//! that is sent again after a crash logs nothing twice.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{self, Event, Intervention};
use agsh_audit::{Change, Error};
use agsh_base::error::{Context as _, Result};
use agsh_base::sync::lock;
use agsh_ipc::batch::{Answer, Batch, Counters, FromBroker, HookFault, Refused};
use agsh_ipc::ending::{Ending, Reason};
use agsh_ipc::limit::Limit;
use agsh_ipc::run::{RunId, RunRecord};
use agsh_policy::Grant;
use agsh_sys::clock;
use agsh_verbs::Observation;

use crate::broker::Broker;
use crate::log_entry::{LogEntry, user_event};
use crate::restore::History;
use crate::run::Run;
use crate::run_setup::new_run;
use crate::{floor, kernel_events, marks, run_egress, signing};

/// A batch that is not in the log yet, with the actions to take once it is.
#[derive(Default)]
pub(crate) struct PendingBatch {
    /// `None` if there is nothing to write.
    change: Option<Arc<Change>>,
    started: Vec<Arc<Run>>,
    ended: Vec<Arc<Run>>,
    answers: Vec<(u64, Answer)>,
    hook_fault: Option<HookFault>,
}

impl PendingBatch {
    pub(crate) fn of(broker: &Broker, LogEntry { events, marks }: LogEntry) -> Self {
        if events.is_empty() && marks.is_empty() {
            return Self::default();
        }
        Self { change: Some(broker.log.change(events, marks)), ..Self::default() }
    }

    /// Commits the batch and then acts on it. It can be retried after an error.
    pub(crate) async fn write(&mut self, broker: &Arc<Broker>) -> Result<(), Error> {
        if let Some(change) = &self.change
            && let Err(error) = broker.log.commit(change).await
        {
            // The enforcer has already carried out these requests, so their callers must not wait for disk space.
            broker.enforcer.deliver_answers(std::mem::take(&mut self.answers));
            return Err(error);
        }
        let Self { started, ended, answers, hook_fault, .. } = std::mem::take(self);
        for run in started {
            broker.requests.track_grants(&run);
            broker.requests.watch_commands(&run);
            broker.runs.announce_child(run.record());
        }
        for run in ended {
            broker.signing.note_run_end();
            broker.triggers.ended.record_end(&run);
            broker.runs.remove(run.record().id);
            run.ended.send_replace(true);
            broker.messages.close_mailboxes();
        }
        broker.handle_hook_fault(hook_fault).await;
        broker.enforcer.deliver_answers(answers);
        Ok(())
    }
}

/// Applies a batch to the broker's state, and returns what must be logged. The runs in `inherited` started before this
/// broker did, so the log may already have events of theirs.
pub(crate) async fn read(broker: &Arc<Broker>, batch: Batch, inherited: &[RunId]) -> Result<PendingBatch> {
    let mut entry = LogEntry::default();
    let mut started = Vec::new();
    for record in batch.started {
        let is_inherited = inherited.contains(&record.id);
        if let Some(run) = add_run(broker, record, is_inherited, &mut entry)? {
            started.push(run);
        }
    }
    let survivors = started.iter().filter(|run| inherited.contains(&run.record().id));
    futures_util::future::join_all(survivors.map(|run| run.restore_jobs())).await;
    set_grants(broker, batch.regranted);
    for (id, added) in batch.floors {
        let Some(run) = broker.runs.get(id) else { continue };
        floor::tighten(&broker.log, &run, added, &mut entry)?;
    }
    // On a full disk these would use up the reserve.
    if !broker.log.is_unwritable() {
        entry.events.extend(batch.refused.into_iter().map(|refused| refusal_event(broker, refused)));
    }
    if let Some(signed) = batch.signed {
        signing::add_signature(broker, signed, &mut entry)?;
    }
    // These come first, since the denials that follow name them.
    for thrown in batch.thrown {
        broker.switches.add_thrown(thrown).await;
    }
    kernel_events::add(broker, batch.ring, &batch.events, &batch.ahead, &mut entry)?;
    for (id, counters) in &batch.counters {
        let Some(run) = broker.runs.get(*id) else { continue };
        add_counters(broker, &run, counters, &mut entry)?;
    }
    let mut ended = Vec::new();
    for &(id, ending) in &batch.ended {
        let Some(run) = broker.runs.get(id) else { continue };
        run.context.services.run_egress.close().await;
        if let Some(cgroup_id) = run.record().cgroup_id {
            lock(&broker.summarizer).forget_run(cgroup_id);
        }
        add_ending(broker, &run, ending, &mut entry);
        ended.push(run);
    }
    Ok(PendingBatch {
        started,
        ended,
        answers: batch.answers,
        hook_fault: batch.hook_fault,
        ..PendingBatch::of(broker, entry)
    })
}

/// Applies a batch that has only answers and grants, and nothing to log.
pub(crate) fn take_answers(broker: &Broker, batch: Batch) {
    set_grants(broker, batch.regranted);
    broker.enforcer.deliver_answers(batch.answers);
}

fn set_grants(broker: &Broker, regranted: Vec<(RunId, Vec<Grant>)>) {
    for (id, grants) in regranted {
        if let Some(run) = broker.runs.get(id) {
            run.set_grants(grants);
        }
    }
}

/// Adds a run to the table. If this broker cannot use the record, it kills that run and the others carry on.
fn add_run(
    broker: &Arc<Broker>,
    record: RunRecord,
    is_inherited: bool,
    entry: &mut LogEntry,
) -> Result<Option<Arc<Run>>> {
    let id = record.id;
    let (record, killed) = check_agent_claim(broker, record);
    let described = broker.manifests.describe(&record.sealed);
    let made = described.and_then(|manifest| Ok((new_run(record, &manifest, broker)?, manifest)));
    let (run, manifest) = match made {
        Ok(made) => made,
        Err(error) => {
            tracing::error!("ending run {id}: {error}");
            let _ = broker.enforcer.outbox.send(FromBroker::Stalled(error.to_string()));
            let _ = broker.enforcer.outbox.send(FromBroker::Kill(id));
            return Ok(None);
        }
    };
    run_egress::serve(broker, &run);
    let mut history = History::default();
    if is_inherited {
        history = History::read(&broker.log, &id.to_string()).context("cannot read the log")?;
        broker.restore(&run, &history).context("cannot read the log")?;
        crate::restore::switches(&run, &history);
    }
    // A child draws on its parent's budget, so it is refused calls too if that could not be restored.
    if let Some(damage) = broker.runs.parent_of(run.record()).and_then(|parent| parent.damage.get().cloned()) {
        run.damage.get_or_init(|| damage);
    }
    if !history.has_started() {
        entry.events.push(run.start_event(&manifest.redacted));
    }
    entry.marks.push((marks::of_run(id, marks::OPEN), Some(1)));
    entry.events.extend(history.interruptions().chain(killed).map(|kind| run.event(kind)));
    entry.events.extend(broker.restore_pause(&run, history.was_paused()));
    entry.events.extend(run.resume_requests(history.requests()));
    if !run.record().added_floor.is_empty() {
        floor::tighten(&broker.log, &run, run.record().added_floor.clone(), entry)?;
    }
    broker.runs.insert(Arc::clone(&run));
    // A switch that was thrown just now has reached only the runs in the table.
    run.apply_grants();
    Ok(Some(run))
}

/// Kills a run that exceeds the bounds of the agent identity that it names, before it starts anything. In that case it
/// returns the record without the identity, and the event to log.
fn check_agent_claim(broker: &Broker, record: RunRecord) -> (RunRecord, Option<Kind>) {
    if !broker.identities.has_invalid_agent(&record) {
        return (record, None);
    }
    let _ = broker.enforcer.outbox.send(FromBroker::Kill(record.id));
    let by = "agsh, since the run is not within the bounds of the agent that it names".into();
    (RunRecord { agent: None, ..record }, Some(Kind::RunKilled(Intervention { by })))
}

fn refusal_event(broker: &Broker, refused: Refused) -> Event {
    let Refused { uid, parent, attempt, reason, is_reported, unix_nano, skipped } = refused;
    let by = if is_reported { "caller" } else { "enforcer" }.into();
    let kind = Kind::RunRefused(proto::RunRefused {
        command: attempt.command,
        workspace: attempt.workspace,
        reason,
        by,
        skipped,
    });
    let event = match parent.and_then(|parent| broker.runs.get(parent)) {
        Some(parent) => parent.event(kind),
        None => user_event(uid, kind),
    };
    Event { time_unix_nano: unix_nano, ..event }
}

fn mark(broker: &Broker, name: &str) -> Result<u64> {
    broker.log.mark(name).context("cannot read the log")
}

/// Adds events for the counters that have grown since the totals in the run's marks.
fn add_counters(broker: &Broker, run: &Run, counters: &Counters, entry: &mut LogEntry) -> Result<()> {
    // If the run's end is already logged, this batch is a repeat, and the marks to compare with are deleted.
    if run.is_end_logged.load(Ordering::Relaxed) {
        return Ok(());
    }
    let mut growth = |counter: &str, total: u64| -> Result<u64> {
        let name = marks::of_run(run.record().id, counter);
        let growth = total.saturating_sub(mark(broker, &name)?);
        if growth > 0 {
            entry.marks.push((name, Some(total)));
        }
        Ok(growth)
    };
    let denied = growth(marks::LOST_DENIED, counters.lost_denied)?;
    let allowed = growth(marks::LOST_ALLOWED, counters.lost_allowed)?;
    let mut hit = Vec::new();
    for (&limit, &total) in &counters.limits {
        if growth(limit.name(), total)? > 0 {
            hit.push(limit);
        }
    }
    if allowed > 0 {
        lock(&broker.summarizer).note_loss();
    }
    if denied + allowed > 0 {
        run.context.observe(clock::since_boot(), Observation::DenialsLost(denied));
        entry.events.push(run.event(Kind::EventsLost(proto::EventsLost { denied, allowed })));
    }
    entry.events.extend(hit.into_iter().map(|limit| limit_hit(run, limit)));
    Ok(())
}

fn add_ending(broker: &Broker, run: &Run, ending: Ending, entry: &mut LogEntry) {
    entry.marks.push((marks::of_run(run.record().id, ""), None));
    if run.is_end_logged.swap(true, Ordering::Relaxed) {
        return;
    }
    if let Some(parent) = broker.runs.parent_of(run.record()) {
        for (index, budget) in run.budgets().into_iter().enumerate() {
            let name = marks::SPENT_BY_ENDED_CHILDREN[index];
            let counter = &parent.spent_by_ended_children[index];
            // The token counts come from a model's server and can be anything, and the log stores a signed number.
            let total = counter.load(Ordering::Relaxed).saturating_add(budget.spent()).min(i64::MAX.cast_unsigned());
            counter.store(total, Ordering::Relaxed);
            entry.marks.push((marks::of_run(parent.record().id, name), Some(total)));
        }
    }
    entry.events.extend(run.close_requests());
    if ending.reason == Reason::WallTime {
        entry.events.push(limit_hit(run, Limit::WallTime));
    }
    entry.events.push(
        run.event(Kind::RunEnded(proto::RunEnded { reason: ending.reason.name().into(), exit_code: ending.exit_code })),
    );
}

fn limit_hit(run: &Run, limit: Limit) -> Event {
    let message = limit.explain_with(&run.record().sealed.limits, run.record().default_limits);
    run.context.observe(clock::since_boot(), Observation::LimitHit(message.clone()));
    run.event(Kind::LimitHit(proto::LimitHit { limit: limit.name().into(), message }))
}
