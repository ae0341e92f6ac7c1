//! Compares two runs for the board. The command line does the same on its own side, with room for longer runs.

use super::control::{Control, ControlError, Person};
use super::watch::no_run;
use crate::audit::compare::Story;
use crate::audit::compare::diff::{Diff, diff};
use crate::audit::{self, Filter, Log};

/// Of each run's events, which the broker holds all at once.
const MAX_MEBIBYTES: usize = 32;

impl Control {
    pub async fn diff(&self, person: &Person, a: String, b: String) -> Result<Diff, ControlError> {
        let sight = person.sight()?;
        self.catch_up(None).await;
        let compare = move |log: &Log| {
            let read = |id: &str| story(log, Filter { run_id: Some(id.into()), ..sight.clone() });
            Ok(match (read(&a)?, read(&b)?) {
                (Some(a), Some(b)) => diff(&a, &b).map_err(|error| ControlError::Damaged(error.to_string())),
                (found, _) => Err(no_run(if found.is_none() { &a } else { &b })),
            })
        };
        self.read_log(person.uid, compare).await?
    }
}

fn story(log: &Log, mut filter: Filter) -> Result<Option<Story>, audit::Error> {
    let Some(first) = log.read(&filter, 1)?.pop() else { return Ok(None) };
    let through = *log.committed().borrow();
    filter.from_seq = first.seq + 1;
    let Some(mut story) = Story::begin(first, log.last_pruning()?.through_seq) else { return Ok(None) };
    while filter.from_seq <= through {
        log.page(&mut filter, through)?.into_iter().try_for_each(|event| story.add(event, MAX_MEBIBYTES))?;
    }
    Ok(Some(story))
}
