//! Rebuilds a run's state from the log after a restart, and closes the calls that the earlier broker left open.

use std::sync::atomic::Ordering;
use std::time::Duration;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{CallEnded, CapabilityRequest, Event, HttpResponse, LiveRun};
use agsh_audit::{Error, Log};
use agsh_base::sync::lock;
use agsh_jobs::details::JobState;
use agsh_jobs::job::Job;
use agsh_verbs::registry;

use crate::broker::Broker;
use crate::run::Run;
use crate::summary::{CHECKPOINT_EVENTS, Summary};
use crate::switch_state::with_number;
use crate::{call, marks};

const INTERRUPTED: &str = "agsh's services stopped during the call";
/// How long a new broker waits for the workers. That of a paused run does not answer.
const LIST_TIMEOUT: Duration = Duration::from_millis(500);

/// What the log records about a run. The default value describes a new run.
#[derive(Default)]
pub(crate) struct History {
    totals: LiveRun,
    /// The events that [`Summary::kept`] lists.
    pub events: Vec<Event>,
    /// Set if some of the run's events cannot be read.
    pub damage: Option<Error>,
}

impl History {
    pub(crate) fn read(log: &Log, run_id: &str) -> Result<Self, Error> {
        let summary = match Summary::read(log, run_id) {
            Err(error) if error.is_damage() => return Ok(Self { damage: Some(error), ..Self::default() }),
            summary => summary?,
        };
        let mut history = Self { totals: summary.totals, ..Self::default() };
        for seq in summary.kept {
            match log.event(seq).and_then(|event| event.ok_or(Error::Damaged { seq })) {
                Err(error) if error.is_damage() => {
                    history.damage.get_or_insert(error);
                }
                event => history.events.push(event?),
            }
        }
        Ok(history)
    }

    fn kinds(&self) -> impl DoubleEndedIterator<Item = &Kind> {
        self.events.iter().filter_map(|event| event.kind.as_ref())
    }

    pub(crate) fn has_started(&self) -> bool {
        self.damage.is_some() || self.kinds().any(|kind| matches!(kind, Kind::RunStarted(_)))
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.kinds().any(|kind| matches!(kind, Kind::RunEnded(_)))
    }

    /// Returns `None` if the run was never paused. It never returns `Some(false)` for a damaged history, since the
    /// damaged event could be a later pause.
    pub(crate) fn was_paused(&self) -> Option<bool> {
        let last = self.kinds().rfind(|kind| matches!(kind, Kind::RunPaused(_) | Kind::RunResumed(_)))?;
        let is_paused = matches!(last, Kind::RunPaused(_));
        if !is_paused && self.damage.is_some() {
            return None;
        }
        Some(is_paused)
    }

    /// Returns the logged states of the run's requests, newest first.
    pub(crate) fn requests(&self) -> impl Iterator<Item = CapabilityRequest> {
        self.kinds().rev().filter_map(|kind| match kind {
            Kind::RequestChanged(change) => change.request.clone(),
            _ => None,
        })
    }

    /// Returns an end event for each call and each HTTP request that has none.
    pub(crate) fn interruptions(&self) -> impl Iterator<Item = Kind> {
        self.kinds().filter_map(|kind| match kind {
            Kind::CallStarted(call) => {
                Some(Kind::CallEnded(CallEnded { error: INTERRUPTED.into(), ..call::call_ended_from(call) }))
            }
            Kind::HttpRequest(request) => Some(Kind::HttpResponse(HttpResponse {
                request_id: request.request_id.clone(),
                method: request.method.clone(),
                url: request.url.clone(),
                error: INTERRUPTED.into(),
                ..HttpResponse::default()
            })),
            _ => None,
        })
    }
}

impl Broker {
    /// Restores the budget and the session of a run that started under an earlier broker.
    pub(crate) fn restore(&self, run: &Run, history: &History) -> Result<(), Error> {
        // What an ended run has spent is already in its parent's marks.
        if history.has_ended() {
            run.is_end_logged.store(true, Ordering::Relaxed);
            return Ok(());
        }
        let mut last_call_id = history.totals.last_call_id;
        run.context.calls.restore(history.totals.calls);
        run.tokens.restore(history.totals.tokens);
        for kind in history.kinds() {
            match kind {
                Kind::CallStarted(open) => {
                    last_call_id = last_call_id.max(open.call_id);
                    run.context.calls.restore(1);
                }
                Kind::CallEnded(setting) => {
                    run.context.calls.restore(1);
                    if let Some(restore) = registry::find(&setting.verb).and_then(|entry| entry.restore)
                        && let Ok(result) = serde_json::from_str(&setting.result)
                    {
                        restore(&run.context, &setting.target, &result);
                    }
                }
                _ => {}
            }
        }
        run.last_call_id.store(last_call_id, Ordering::Relaxed);
        // This forces a checkpoint. Otherwise a run that outlives many brokers, with few events under each, would never
        // get one.
        run.events_since_checkpoint.store(CHECKPOINT_EVENTS, Ordering::Relaxed);

        let mark = |name| self.log.mark(&marks::of_run(run.record().id, name));
        run.logged_ahead.store(mark(marks::AHEAD)?, Ordering::Relaxed);
        for (index, budget) in run.budgets().into_iter().enumerate() {
            let spent = mark(marks::SPENT_BY_ENDED_CHILDREN[index])?;
            run.spent_by_ended_children[index].store(spent, Ordering::Relaxed);
            budget.restore(spent);
        }
        if let Some(damage) = &history.damage {
            tracing::error!("refusing the calls of run {}: {damage}", run.record().id);
            run.damage.get_or_init(|| {
                format!("agsh cannot rebuild this run's budget and session, so start a new run: {damage}")
            });
        }
        Ok(())
    }
}

impl Run {
    /// Asks the worker which call started each of its background jobs, so that their events go on naming it.
    pub(crate) async fn restore_jobs(&self) {
        let worker = &self.context.services.worker;
        let Ok(Ok((done, _))) = tokio::time::timeout(LIST_TIMEOUT, worker.ask::<Vec<JobState>>(&Job::List)).await
        else {
            return;
        };
        for job in done.result.unwrap_or_default() {
            worker.origins.add_job(job.origin, job.since, job.call_id);
        }
    }
}

/// Restores the switches that an earlier broker has logged. An event that cannot be read may be one of them.
pub(crate) fn switches(run: &Run, history: &History) {
    for event in &history.events {
        if let Some(Kind::SwitchThrown(thrown)) = &event.kind
            && let Some(state) = run.switches.0.get(thrown.index as usize)
        {
            *lock(&state.cause) = Some(with_number(&thrown.cause(), event.seq));
        }
    }
    if history.damage.is_some() {
        for state in run.switches.0.iter().filter(|state| state.owner == run.record().id) {
            lock(&state.cause).get_or_insert_with(|| "its events are damaged".into());
        }
    }
}
