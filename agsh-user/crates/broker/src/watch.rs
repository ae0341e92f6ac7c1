//! The control API's methods for the board: a run's details, its events from the newest back, and live updates.

use std::collections::{BTreeSet, HashMap};

use agsh_api::proto::event::Kind;
use agsh_api::proto::{self, Event};
use agsh_audit::{Error, Filter, Log};
use agsh_base::text::quoted;
use agsh_ipc::run::{OBSERVING, RunId};
use prost::Message as _;

use crate::control::ControlApi;
use crate::error::ControlError;
use crate::log_readers::EventStream;
use crate::principal::{Principal, Scope};
use crate::run_control::{run_from_start_event, with_ending};
use crate::search::EventSearch;

/// A page of a timeline ends at `PAGE_EVENTS` events, or with the event that takes it past `PAGE_BYTES`.
const PAGE_EVENTS: usize = 200;
const PAGE_BYTES: usize = 1 << 20;

pub struct RunDetails {
    pub run: proto::Run,
    /// The manifest's canonical form.
    pub manifest: String,
    pub not_enforced: Vec<String>,
    pub spent: Spent,
}

/// What a run and its descendants have spent from its budget.
#[derive(Default, serde::Serialize)]
pub struct Spent {
    calls: u64,
    tokens: u64,
    children: u64,
}

impl Spent {
    /// Adds up the spending of a run that has ended, whose first event is `start`.
    fn from_log(log: &Log, start: &Event) -> Result<Self, Error> {
        let end = log.last(&start.run_id, "run_ended")?.map_or(u64::MAX, |end| end.seq);
        let only = |kind: &str| Filter { from_seq: start.seq, kinds: vec![kind.into()], ..Filter::default() };
        let mut parents = Vec::new();
        log.visit_newest_first(&Filter { uid: Some(start.uid), ..only("run_started") }, end, |event| {
            parents.extend(
                run_from_start_event(event)
                    .map(|run| (run.run_id, run.parent_run_id, run.engine || !run.server.is_empty())),
            );
            true
        })?;
        let mut family = BTreeSet::from([start.run_id.clone()]);
        let mut spent = Self::default();
        for (run, parent, is_part) in parents.into_iter().rev() {
            if family.contains(&parent) {
                family.insert(run);
                spent.children += u64::from(!is_part);
            }
        }
        for run in family {
            let kinds = vec!["call_ended".into(), "model_call".into()];
            log.visit_newest_first(&Filter { run_id: Some(run), kinds, ..Filter::default() }, u64::MAX, |event| {
                match event.kind {
                    Some(Kind::CallEnded(call)) => spent.calls += u64::from(call.was_charged()),
                    Some(Kind::ModelCall(call)) => spent.tokens = spent.tokens.saturating_add(call.tokens()),
                    _ => {}
                }
                true
            })?;
        }
        Ok(spent)
    }
}

/// A live update for the board.
pub enum BoardUpdate {
    Event(Box<Event>),
    /// A request that the principal may see has changed. This is separate from the event because an approver sees
    /// requests whose events they may not read.
    Requests,
}

/// Returns the kinds for a filter, where an empty list means all. `kernel_allowed` events far outnumber the rest, so
/// they are included only if `allowed` is set.
fn kinds(allowed: bool) -> Vec<String> {
    if allowed {
        return Vec::new();
    }
    Kind::NAMES.iter().filter(|&&kind| kind != "kernel_allowed").map(ToString::to_string).collect()
}

fn start_of(log: &Log, visible: &Filter) -> Result<Option<Event>, Error> {
    // A run's first event is its start.
    Ok(log.read(visible, 1)?.pop())
}

pub(crate) fn run_not_found(run_id: &str) -> ControlError {
    ControlError::NotFound(format!("you have no run {}", quoted(run_id)))
}

impl ControlApi {
    pub async fn run_details(&self, principal: &Principal, run_id: &str) -> Result<RunDetails, ControlError> {
        principal.require_scope(Scope::RunsRead)?;
        let visible = Filter { run_id: Some(run_id.into()), ..principal.event_filter()? };
        let live = RunId::parse(run_id).and_then(|id| self.0.runs.find(|run| run.id == id));
        let home = self.0.home.clone();
        let read = move |log: &Log| {
            let Some(start) = start_of(log, &visible)? else { return Ok(None) };
            let Some(Kind::RunStarted(started)) = start.kind.clone() else { return Ok(None) };
            let Some(run) = run_from_start_event(start.clone()) else { return Ok(None) };
            let (run, spent) = match live {
                Some(live) => (
                    live.describe(),
                    Spent {
                        calls: live.context.calls.spent(),
                        tokens: live.tokens.spent(),
                        children: live.record().id.spawn_count(&home),
                    },
                ),
                None => (with_ending(log, run)?, Spent::from_log(log, &start)?),
            };
            Ok(Some(RunDetails { run, manifest: started.manifest, not_enforced: started.not_enforced, spent }))
        };
        self.0.readers.read(principal.uid, read).await?.ok_or_else(|| run_not_found(run_id))
    }

    /// Returns a page of a run's events that match `search`, up to number `through`, newest first.
    pub async fn timeline(
        &self,
        principal: &Principal,
        run_id: &str,
        through: u64,
        allowed: bool,
        search: EventSearch,
    ) -> Result<Vec<Event>, ControlError> {
        let visible = Filter { run_id: Some(run_id.into()), ..principal.event_filter()? };
        let read = move |log: &Log| {
            let mut page = Vec::new();
            let mut bytes = 0;
            let start = start_of(log, &visible)?;
            // What a run that observes would have been denied is among the allowed events.
            let kinds = kinds(allowed || start.as_ref().is_some_and(|start| start.enforcement == OBSERVING));
            // A call is shown whole if either of its events matches. These are the ends whose starts are yet to come.
            let mut unmatched_ends = HashMap::new();
            let mut matched_calls = BTreeSet::new();
            log.visit_newest_first(&Filter { kinds, ..visible }, through, |event| {
                let is_routine = matches!(&event.kind, Some(Kind::KernelAllowed(it)) if it.would_deny.is_none());
                if (is_routine && !allowed) || !search.shows(&event) {
                    return true;
                }
                let is_match = search.has_words(&event);
                match &event.kind {
                    Some(Kind::CallEnded(call)) if is_match => drop(matched_calls.insert(call.call_id)),
                    Some(Kind::CallEnded(call)) => return unmatched_ends.insert(call.call_id, event).is_none(),
                    Some(Kind::CallStarted(call)) => {
                        let end = unmatched_ends.remove(&call.call_id);
                        if !matched_calls.remove(&call.call_id) && !is_match {
                            return true;
                        }
                        page.extend(end);
                    }
                    _ if !is_match => return true,
                    _ => {}
                }
                bytes += event.encoded_len();
                page.push(event);
                page.len() < PAGE_EVENTS && bytes < PAGE_BYTES
            })?;
            Ok(start.map(|_| page))
        };
        self.0.readers.read(principal.uid, read).await?.ok_or_else(|| run_not_found(run_id))
    }

    /// Streams every update that the principal may see after the event numbered `last` or, without that, from now on.
    pub fn watch(
        &self,
        principal: &Principal,
        last: Option<u64>,
        allowed: bool,
    ) -> Result<EventStream<BoardUpdate>, ControlError> {
        let from_seq = last.unwrap_or(*self.0.log.committed().borrow()).saturating_add(1);
        let sees_requests = principal.require_scope(Scope::RequestsRead).is_ok();
        let sees_events = match principal.event_filter() {
            Ok(_) => true,
            Err(_) if sees_requests => false,
            Err(error) => return Err(error),
        };
        let &Principal { uid, reads_all, approves, .. } = principal;
        let filter = Filter {
            from_seq,
            uid: (!reads_all && !approves).then_some(uid),
            kinds: kinds(allowed),
            ..Filter::default()
        };
        let to_updates = move |event: Event| {
            let is_request = matches!(event.kind, Some(Kind::RequestChanged(_)));
            let requests = (is_request && sees_requests).then_some(BoardUpdate::Requests);
            // The filter passes only events of users whose requests the principal may see.
            let is_readable = sees_events && (reads_all || event.uid == uid);
            [is_readable.then(|| BoardUpdate::Event(event.into())), requests]
        };
        self.stream_events(principal, filter, true, to_updates)
    }
}
