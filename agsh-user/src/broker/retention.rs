//! Drops the log's oldest events. The event that says so takes their place as the start of the chain.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use prost::Message as _;

use super::Broker;
use crate::audit::{self, Filter, Log};
use crate::error::lock;
use crate::proto::event::Kind;
use crate::proto::{self, Event, LiveRun, LogPruned, Unexported};
use crate::settings::Retention;
use crate::verbs;

/// How often the size is looked at.
const TICK: Duration = Duration::from_secs(1);
/// Events that one step drops. Calls wait for its transaction.
const STEP_EVENTS: u64 = 10_000;
/// What a row and its entries in the indexes take besides the event, roughly.
const ROW_BYTES: u64 = 64;
/// A log is cut this fraction below its size, and may pass its age by the second, so that neither takes many small steps.
const SIZE_SLACK: u64 = 10;
const AGE_SLACK: u64 = 100;

/// How far one step is to go.
#[derive(Clone, Copy)]
enum Goal {
    Before(i64),
    Bytes(u64),
}

pub async fn keep(broker: Arc<Broker>, retention: Retention) {
    let mut last_error = String::new();
    while retention.max_age_seconds.or(retention.max_bytes).is_some() {
        let error = enforce(&broker, retention).await.err().map(|error| error.to_string()).unwrap_or_default();
        if !error.is_empty() && error != last_error {
            tracing::error!("retention: {error}");
        }
        last_error = error;
        tokio::time::sleep(TICK).await;
    }
}

async fn enforce(broker: &Broker, retention: Retention) -> Result<(), audit::Error> {
    let log = &broker.log;
    if let Some(age) = retention.max_age_seconds {
        let ago = |seconds: u64| proto::now_unix_nano().saturating_sub_unsigned(seconds.saturating_mul(1_000_000_000));
        let chain = Filter { from_seq: log.last_pruning()?.through_seq + 1, ..Filter::default() };
        let oldest = log.read(&chain, 1).unwrap_or_default().pop().map_or(0, |event| event.time_unix_nano);
        let (is_due, cutoff) = (oldest < ago(age.saturating_add(age / AGE_SLACK)), ago(age));
        while is_due && step(broker, Goal::Before(cutoff)).await? {}
    }
    if let Some(most) = retention.max_bytes
        && log.bytes()? > most
    {
        while let excess @ 1.. = log.bytes()?.saturating_sub(most - most / SIZE_SLACK)
            && step(broker, Goal::Bytes(excess)).await?
        {}
    }
    Ok(())
}

/// Returns whether there was anything to drop.
async fn step(broker: &Broker, goal: Goal) -> Result<bool, audit::Error> {
    // In this order, every run that has an event up to there and no end in the log is among these.
    let (log, through) = (broker.log.clone(), *broker.log.committed().borrow());
    let live = lock(&broker.runs).keys().map(ToString::to_string).collect();
    let planned = tokio::task::spawn_blocking(move || plan(&log, goal, through, &live)).await;
    let Some(Plan { from_seq, mut pruned, spared, .. }) =
        planned.map_err(|cause| audit::Error::Write(cause.to_string()))??
    else {
        return Ok(false);
    };
    let behind = broker
        .exporters
        .statuses()
        .into_iter()
        .map(|it| Unexported { exporter: it.name, from_seq: from_seq.max(it.exported_seq + 1) });
    pruned.unexported = behind.filter(|it| it.from_seq <= pruned.through_seq).collect();
    let is_routine = pruned.unexported.is_empty() && pruned.problem.is_empty();
    let warning = (!is_routine).then(|| audit::render::pruning(&pruned));
    broker.log.prune(pruned, spared).await?;
    warning.inspect(|warning| tracing::warn!("retention: {warning}"));
    Ok(true)
}

#[derive(Default)]
struct Plan {
    /// The first event of the chain as it is.
    from_seq: u64,
    pruned: LogPruned,
    spared: BTreeSet<u64>,
    runs: BTreeMap<String, LiveRun>,
    /// The start of each call of a live run whose end has not been met.
    open: BTreeMap<(String, u64), u64>,
    /// The latest call that set each part of a live run's session.
    settings: BTreeMap<(String, String), u64>,
    has_gain: bool,
}

fn plan(log: &Log, goal: Goal, through: u64, live: &BTreeSet<String>) -> Result<Option<Plan>, audit::Error> {
    let before = log.last_pruning()?;
    let runs = before.live_runs.into_iter().filter(|run| live.contains(&run.run_id));
    let runs = runs.map(|run| (run.run_id.clone(), run)).collect();
    let pruned =
        LogPruned { through_seq: before.through_seq, through_hash: before.through_hash, ..LogPruned::default() };
    let mut plan = Plan { from_seq: before.through_seq + 1, pruned, runs, ..Plan::default() };
    let (mut filter, mut bytes) = (Filter::default(), 0);
    'reading: while filter.from_seq <= through {
        let page = match log.page(&mut filter, through) {
            Err(audit::Error::Damaged { seq }) => {
                filter.from_seq = seq + 1;
                continue;
            }
            page => page?,
        };
        for event in page {
            let is_far_enough = match goal {
                Goal::Before(cutoff) => event.time_unix_nano >= cutoff,
                Goal::Bytes(excess) => bytes >= excess,
            };
            // What an earlier step spared is always looked at again.
            if event.seq >= plan.from_seq && (is_far_enough || plan.pruned.events >= STEP_EVENTS) {
                break 'reading;
            }
            plan.pruned.through_seq = plan.pruned.through_seq.max(event.seq);
            if live.contains(&event.run_id) && plan.is_needed(&event) {
                plan.spared.insert(event.seq);
            } else {
                bytes += event.encoded_len() as u64 + ROW_BYTES;
                plan.pruned.events += 1;
                plan.has_gain |= !matches!(event.kind, Some(Kind::LogPruned(_)));
            }
        }
    }
    if !plan.has_gain {
        return Ok(None);
    }
    plan.pruned.reason = if matches!(goal, Goal::Before(_)) { "age" } else { "size" }.into();
    plan.pruned.live_runs = std::mem::take(&mut plan.runs).into_values().collect();
    log.attest(&mut plan.pruned, &plan.spared)?;
    Ok(Some(plan))
}

impl Plan {
    fn totals(&mut self, run_id: &str) -> &mut LiveRun {
        self.runs.entry(run_id.into()).or_insert_with(|| LiveRun { run_id: run_id.into(), ..LiveRun::default() })
    }

    /// Drops an event that was to be spared.
    fn release(&mut self, seq: u64) {
        self.spared.remove(&seq);
        self.pruned.events += 1;
        self.has_gain = true;
    }

    /// Whether the next broker needs this event of a live run. Of most calls it needs only a count.
    fn is_needed(&mut self, event: &Event) -> bool {
        let run_id = || event.run_id.clone();
        match &event.kind {
            Some(Kind::CallStarted(call)) => {
                self.open.insert((run_id(), call.call_id), event.seq);
                true
            }
            Some(Kind::CallEnded(call)) => {
                if let Some(start) = self.open.remove(&(run_id(), call.call_id)) {
                    self.release(start);
                }
                let setting = verbs::find(&call.verb).and_then(|verb| verb.setting).filter(|_| call.outcome == "ok");
                let setting =
                    setting.map(|of| of(&call.target, &serde_json::from_str(&call.result).unwrap_or_default()));
                let is_state = setting.as_ref().is_some_and(|(_, is_set)| *is_set);
                let replaced = setting.and_then(|(part, _)| {
                    if is_state {
                        self.settings.insert((run_id(), part), event.seq)
                    } else {
                        self.settings.remove(&(run_id(), part))
                    }
                });
                replaced.inspect(|&seq| self.release(seq));
                let run = self.totals(&event.run_id);
                run.last_call_id = run.last_call_id.max(call.call_id);
                run.calls += u64::from(!is_state && call.was_charged()) + u64::from(replaced.is_some());
                is_state
            }
            Some(Kind::ModelCall(call)) => {
                let run = self.totals(&event.run_id);
                run.tokens = run.tokens.saturating_add(call.tokens());
                false
            }
            Some(
                Kind::KernelAllowed(_)
                | Kind::KernelDenied(_)
                | Kind::NameLookup(_)
                | Kind::HttpRequest(_)
                | Kind::HttpResponse(_)
                | Kind::EventsLost(_)
                | Kind::LimitHit(_)
                | Kind::MessageSent(_)
                | Kind::MessageRead(_),
            ) => false,
            _ => true,
        }
    }
}
