//! Reduces a live run's events to a few totals and the few events that its state is rebuilt from. Retention drops the
//! other events, and a checkpoint saves the next broker from reading them.

use std::collections::{BTreeMap, BTreeSet};

use agsh_api::proto::event::Kind;
use agsh_api::proto::{CallEnded, Event, LiveRun, PLAIN_CONNECTION, RequestChanged};
use agsh_audit::{Error, Filter, Log, Mark};
use agsh_verbs::registry;

use crate::log_scan::for_each_event;
use crate::marks;

/// A run gets a new checkpoint after this many events, which bounds how many the next broker must read.
pub(crate) const CHECKPOINT_EVENTS: u64 = 1000;
/// The kinds of event that no part of a run's state depends on.
const STATELESS_KINDS: [&str; 8] = [
    "kernel_allowed",
    "kernel_denied",
    "name_lookup",
    "events_lost",
    "limit_hit",
    "message_sent",
    "message_read",
    "server_changed",
];

/// The names of a checkpoint's marks.
const THROUGH: &str = "through";
const CALLS: &str = "calls";
const LAST_CALL_ID: &str = "last_call_id";
const TOKENS: &str = "tokens";
const KEPT: &str = "kept.";

/// The reason for keeping an event. A later event with the same purpose replaces it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Purpose {
    OpenCall(u64),
    OpenHttpRequest(String),
    /// One setting of the session, such as the cwd, under the name that its verb gives it.
    Setting(String),
    /// The latest state of a request for rights.
    Request(String),
    /// Whether the run is paused.
    Pause,
}

pub(crate) struct Summary {
    /// The totals of the events that are not kept.
    pub totals: LiveRun,
    /// The sequence numbers of the events that the run's state is rebuilt from.
    pub kept: BTreeSet<u64>,
    purposes: BTreeMap<Purpose, u64>,
    /// The sequence number of the last event that this summary covers.
    through: u64,
}

impl Summary {
    pub(crate) fn new(totals: LiveRun) -> Self {
        Self { totals, kept: BTreeSet::new(), purposes: BTreeMap::new(), through: 0 }
    }

    /// Summarizes a run from its checkpoint and the events after it. Retention must not prune during the call.
    pub(crate) fn read(log: &Log, run_id: &str) -> Result<Self, Error> {
        let through = *log.committed().borrow();
        let mut summary = Self::starting_point(log, run_id)?;
        let kinds = Kind::NAMES.iter().filter(|kind| !STATELESS_KINDS.contains(kind)).map(ToString::to_string);
        let filter = Filter {
            from_seq: summary.through + 1,
            run_id: Some(run_id.into()),
            kinds: kinds.collect(),
            ..Filter::default()
        };
        let damaged = for_each_event(log, filter, through, |event| {
            summary.add(event);
            true
        })?;
        // Damaged events are kept, so that whoever rebuilds the run's state finds the damage.
        summary.kept.extend(damaged);
        summary.through = through;
        Ok(summary)
    }

    /// Loads the run's checkpoint or, if retention has pruned past that, the totals that retention recorded.
    fn starting_point(log: &Log, run_id: &str) -> Result<Self, Error> {
        let checkpoint = log.marks(&marks::of_run(run_id, marks::CHECKPOINT))?;
        let value = |name| checkpoint.get(name).copied().unwrap_or(0);
        let pruned = log.last_pruning()?;
        if pruned.through_seq > value(THROUGH) {
            let totals = pruned.live_runs.into_iter().find(|run| run.run_id == run_id);
            return Ok(Self::new(totals.unwrap_or_else(|| LiveRun { run_id: run_id.into(), ..LiveRun::default() })));
        }
        let totals = LiveRun {
            run_id: run_id.into(),
            calls: value(CALLS),
            last_call_id: value(LAST_CALL_ID),
            tokens: value(TOKENS),
        };
        let mut summary = Self { through: value(THROUGH), ..Self::new(totals) };
        let kept: BTreeSet<_> =
            checkpoint.iter().filter(|(name, _)| name.starts_with(KEPT)).map(|(_, &seq)| seq).collect();
        for seq in kept {
            match log.event(seq) {
                Ok(Some(event)) => summary.add(&event),
                Ok(None) | Err(Error::Damaged { .. }) => {
                    summary.kept.insert(seq);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(summary)
    }

    /// Returns the marks that store this summary as the run's checkpoint.
    pub(crate) fn checkpoint(&self) -> Vec<Mark> {
        let prefix = marks::of_run(&self.totals.run_id, marks::CHECKPOINT);
        let LiveRun { calls, last_call_id, tokens, .. } = self.totals;
        let mut marks = vec![(prefix.clone(), None)];
        for (name, value) in [(THROUGH, self.through), (CALLS, calls), (LAST_CALL_ID, last_call_id), (TOKENS, tokens)] {
            marks.push((format!("{prefix}{name}"), Some(value)));
        }
        marks.extend(self.kept.iter().map(|&seq| (format!("{prefix}{KEPT}{seq}"), Some(seq))));
        marks
    }

    /// Adds the run's next event to the summary.
    pub(crate) fn add(&mut self, event: &Event) {
        match &event.kind {
            Some(Kind::CallStarted(call)) => self.keep(Purpose::OpenCall(call.call_id), event.seq),
            Some(Kind::CallEnded(call)) => self.end_call(call, event.seq),
            Some(Kind::ModelCall(call)) => self.totals.tokens = self.totals.tokens.saturating_add(call.tokens()),
            Some(Kind::HttpRequest(request)) => {
                if request.denial.is_none() && request.error.is_empty() && request.rule != PLAIN_CONNECTION {
                    self.keep(Purpose::OpenHttpRequest(request.request_id.clone()), event.seq);
                }
            }
            Some(Kind::HttpResponse(reply)) => {
                self.release(&Purpose::OpenHttpRequest(reply.request_id.clone()));
            }
            Some(Kind::RequestChanged(RequestChanged { request: Some(request) })) => {
                self.keep(Purpose::Request(request.id.clone()), event.seq);
            }
            Some(Kind::RunPaused(_) | Kind::RunResumed(_)) => self.keep(Purpose::Pause, event.seq),
            Some(kind) if STATELESS_KINDS.contains(&kind.name()) => {}
            _ => {
                self.kept.insert(event.seq);
            }
        }
    }

    fn end_call(&mut self, call: &CallEnded, seq: u64) {
        self.release(&Purpose::OpenCall(call.call_id));
        self.totals.last_call_id = self.totals.last_call_id.max(call.call_id);
        if call.outcome == "ok"
            && let Some(setting) = registry::find(&call.verb).and_then(|verb| verb.setting)
        {
            let (part, is_set) = setting(&call.target, &serde_json::from_str(&call.result).unwrap_or_default());
            let purpose = Purpose::Setting(part);
            self.totals.calls += u64::from(self.release(&purpose));
            if is_set {
                self.keep(purpose, seq);
                return;
            }
        }
        self.totals.calls += u64::from(call.was_charged());
    }

    fn keep(&mut self, purpose: Purpose, seq: u64) {
        self.release(&purpose);
        self.purposes.insert(purpose, seq);
        self.kept.insert(seq);
    }

    /// Stops keeping the event for `purpose`. Returns whether there was one.
    fn release(&mut self, purpose: &Purpose) -> bool {
        self.purposes.remove(purpose).is_some_and(|seq| self.kept.remove(&seq))
    }
}

#[cfg(test)]
mod tests;
