//! Holds a live run to the rules that the host's floor has gained since its start.

use agsh_api::proto::FloorTightened;
use agsh_api::proto::event::Kind;
use agsh_audit::Log;
use agsh_base::error::{Context as _, Result};
use agsh_policy::List;

use crate::log_entry::LogEntry;
use crate::marks;
use crate::run::Run;

/// Applies `added`, which is all that the floor has gained, and logs the lists that are new.
pub(crate) fn tighten(log: &Log, run: &Run, added: Vec<List>, entry: &mut LogEntry) -> Result<()> {
    let mark = marks::of_run(run.record().id, marks::ADDED_FLOOR);
    let pending = entry.marks.iter().rev().find(|(name, _)| *name == mark).and_then(|(_, count)| *count);
    let logged = pending.map_or_else(|| log.mark(&mark), Ok).context("cannot read the log")?;
    let logged = usize::try_from(logged).unwrap_or(usize::MAX);
    if let Some(new @ [_, ..]) = added.get(logged..) {
        let rules = new.iter().flat_map(|list| list.rules.iter().map(|rule| rule.cite(list.kind)));
        entry.events.push(run.event(Kind::FloorTightened(FloorTightened { rules: rules.collect() })));
        entry.marks.push((mark, Some(added.len() as u64)));
    }
    run.set_floor(added);
    Ok(())
}
