//! Finds a run's recent denials in the log.

use agsh_api::proto::Denial;
use agsh_api::proto::event::Kind;
use agsh_audit::{Filter, Log};

/// How many of a run's latest events are searched for denials, and how many of those a request shows.
const EVENTS_SEARCHED: usize = 500;
const MAX_DENIALS: usize = 10;

/// Returns a run's latest denials that pass `wanted`, one for each operation and target, oldest first.
pub(crate) fn recent_denials(
    log: &Log,
    run_id: String,
    wanted: impl Fn(&Denial) -> bool,
) -> Result<Vec<Denial>, agsh_audit::Error> {
    let kinds = ["kernel_denied", "call_ended", "name_lookup", "http_request"].map(String::from).into();
    let mut found: Vec<Denial> = Vec::new();
    let mut searched = 0;
    log.visit_newest_first(&Filter { run_id: Some(run_id), kinds, ..Filter::default() }, u64::MAX, |event| {
        let denial = match event.kind {
            Some(Kind::CallEnded(event)) => event.denial,
            other => other.as_ref().and_then(Kind::shown_denial).cloned(),
        };
        let is_new =
            |new: &Denial| found.iter().all(|seen| (&seen.operation, &seen.target) != (&new.operation, &new.target));
        if let Some(denial) = denial
            && is_new(&denial)
            && wanted(&denial)
        {
            found.push(denial);
        }
        searched += 1;
        searched < EVENTS_SEARCHED && found.len() < MAX_DENIALS
    })?;
    found.reverse();
    Ok(found)
}
