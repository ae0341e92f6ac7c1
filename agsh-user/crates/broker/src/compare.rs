//! Compares two runs for the board. The command line does the same in its own process, where longer runs fit.

use agsh_audit::{Filter, Log};
use agsh_compare::diff::diff;
use agsh_compare::{Diff, RunHistory};

use crate::control::ControlApi;
use crate::error::ControlError;
use crate::principal::Principal;
use crate::watch::run_not_found;

/// The limit on each run's events, all of which the broker holds in memory at once.
const MAX_MEBIBYTES: usize = 32;

impl ControlApi {
    pub async fn diff(&self, principal: &Principal, a: String, b: String) -> Result<Diff, ControlError> {
        let visible = principal.event_filter()?;
        self.flush(None).await;
        let compare = move |log: &Log| {
            let read = |id: &str| {
                read_history(log, Filter { run_id: Some(id.into()), ..visible.clone() })?
                    .ok_or_else(|| run_not_found(id))
            };
            let compare_both = || {
                let a = read(&a)?;
                let b = read(&b)?;
                diff(&a, &b).map_err(|error| ControlError::Damaged(error.to_string()))
            };
            Ok(compare_both())
        };
        self.0.readers.read(principal.uid, compare).await?
    }
}

fn read_history(log: &Log, mut filter: Filter) -> Result<Option<RunHistory>, ControlError> {
    let Some(first) = log.read(&filter, 1)?.pop() else { return Ok(None) };
    let through = *log.committed().borrow();
    filter.from_seq = first.seq + 1;
    let Some(mut history) = RunHistory::begin(first, log.last_pruning()?.through_seq) else { return Ok(None) };
    while filter.from_seq <= through {
        for event in log.page(&mut filter, through)? {
            history.add(event, MAX_MEBIBYTES)?;
        }
    }
    Ok(Some(history))
}
