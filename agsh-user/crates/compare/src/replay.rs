//! Evaluates every access that a run attempted against another manifest. Nothing is executed or changed.

use std::collections::BTreeMap;

use agsh_api::proto::event::Kind;
use agsh_manifest::AccessQuery;
use agsh_policy::{Evaluator, Gate};
use serde::Serialize;

use crate::attempts::{self, Verdict};
use crate::history::RunHistory;
use crate::layers::{Layers, Timeline};

#[derive(Default, Serialize)]
pub struct Report {
    /// The number of distinct accesses that were evaluated.
    pub checked: usize,
    /// The accesses that were allowed, and that the candidate manifest would deny.
    pub broken: Vec<Change>,
    /// The accesses that were denied, and that the candidate manifest would allow.
    pub opened: Vec<Change>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Change {
    /// The sequence number of the first event whose outcome would change.
    pub seq: u64,
    /// The number of events whose outcome would change.
    pub times: u64,
    pub what: String,
    pub rule: String,
    /// A manifest line that would allow the access.
    pub suggestion: Option<String>,
}

/// Reports the accesses that `candidate` decides differently from the run. `original` is the run's own manifest, moved
/// to the workspace of `candidate`.
pub fn check(history: &RunHistory, original: &Evaluator, candidate: &Evaluator) -> Report {
    let (attempts, _) = attempts::read(history, &candidate.sealed().workspace);
    let (mut then, mut now) = (Timeline::new(original, history), Timeline::new(candidate, history));
    let has_gates =
        [original, candidate].iter().flat_map(|it| &it.sealed().programs).any(|rule| rule.gate != Gate::Open);
    let mut firsts: BTreeMap<(AccessQuery, bool, [Layers; 2]), _> = BTreeMap::new();
    for attempt in attempts.into_iter().filter(|it| has_gates || !matches!(it.query, AccessQuery::Command(..))) {
        let layers = [then.advance(&attempt), now.advance(&attempt)];
        let attempts::Attempt { seq, query, verdict, .. } = attempt;
        let was_allowed = matches!(verdict, Verdict::Allowed | Verdict::Inferred);
        let (_, times, _) = firsts.entry((query, was_allowed, layers)).or_insert((seq, 0, verdict));
        *times += 1;
    }
    let mut report = Report { checked: firsts.len(), notes: notes(history, candidate), ..Report::default() };
    let had_grants = had_grants(history);
    for ((query, was_allowed, layers), (seq, times, verdict)) in firsts {
        let Some(then) = then.decide(layers[0], &query, original.sealed()) else { continue };
        let Some(now) = now.decide(layers[1], &query, original.sealed()) else { continue };
        // Skip a denial or an inferred access that the run's own manifest does not explain, since something other than
        // the manifest decided it.
        let is_explained = then.allowed == was_allowed || verdict == Verdict::Allowed || (was_allowed && had_grants);
        // A command that a person approved under the same rule is no change.
        let was_asked = matches!(query, AccessQuery::Command(..)) && !then.allowed && now.rule.contains("programs.ask");
        if is_explained && now.allowed != was_allowed && !was_asked {
            let change = Change { seq, times, what: query.to_string(), rule: now.rule, suggestion: now.suggestion };
            if was_allowed {
                report.broken.push(change);
            } else {
                report.opened.push(change);
            }
        }
    }
    report.broken.extend(over_budget(history, candidate));
    for changes in [&mut report.broken, &mut report.opened] {
        changes.sort_by_key(|change| change.seq);
    }
    report
}

fn had_grants(history: &RunHistory) -> bool {
    history.kinds().any(|(_, kind)| {
        matches!(kind, Kind::RequestChanged(change) if change.request.as_ref().is_some_and(|it| it.status == "approved"))
    })
}

fn over_budget(history: &RunHistory, candidate: &Evaluator) -> Option<Change> {
    let limit = candidate.sealed().limits.calls?;
    let charged = history.kinds().filter(|(_, kind)| matches!(kind, Kind::CallEnded(call) if call.was_charged()));
    let mut excess = charged.skip(limit.try_into().ok()?).map(|(seq, _)| seq);
    Some(Change {
        seq: excess.next()?,
        times: 1 + excess.count() as u64,
        what: format!("every call after the first {limit}"),
        rule: format!("budget.calls = {limit}"),
        suggestion: None,
    })
}

fn notes(history: &RunHistory, candidate: &Evaluator) -> Vec<String> {
    let mut notes = history.gaps();
    if candidate.sealed().programs.iter().any(|rule| !rule.variables.is_empty()) {
        notes.push("the log has no variables, so the rules of [[programs]] that have `env` were not checked".into());
    }
    if !history.has_kernel_events() {
        notes.push(
            "the landlock tier logs nothing of what programs do, so only the calls themselves were checked".into(),
        );
    } else if !history.has_reads() {
        notes.push("the run was not started with --record, so what its programs read was not checked".into());
    }
    if had_grants(history) {
        notes.push("the run was granted more on request, and no manifest has that".into());
    }
    notes
}
