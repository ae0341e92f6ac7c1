//! The live runs as a tree of parents and children, and each run's count of descendants for `budget.children`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write as _;
use std::sync::Arc;

use agsh_base::error::{Context as _, Result};
use agsh_base::home::Home;
use agsh_ipc::run::{RunId, RunRecord};

/// The record of each run that has started and has not been cleaned up yet.
pub(crate) type LiveRuns = BTreeMap<RunId, Arc<RunRecord>>;

/// Returns the live ancestors of `run`, starting with its parent.
pub(crate) fn ancestors<'a>(live: &'a LiveRuns, run: &RunRecord) -> impl Iterator<Item = &'a Arc<RunRecord>> + use<'a> {
    let parent = run.parent_id().and_then(|parent| live.get(&parent));
    std::iter::successors(parent, |run| live.get(&run.parent_id()?))
}

pub(crate) fn descendants(live: &LiveRuns, id: RunId) -> impl Iterator<Item = &Arc<RunRecord>> {
    live.values().filter(move |run| ancestors(live, run).any(|ancestor| ancestor.id == id))
}

/// Counts `child` against the budget of each of its ancestors. An engine or a server is not counted. The caller must
/// hold the lock on `live`, which also guards the files that hold the counts.
pub(crate) fn charge_child(live: &LiveRuns, child: &RunRecord, home: &Home) -> Result<()> {
    if child.is_part_of_parent() {
        return Ok(());
    }
    for ancestor in ancestors(live, child) {
        let file = File::options().append(true).create(true).open(ancestor.id.spawn_count_file(home));
        file.and_then(|mut file| file.write_all(b".")).context("cannot count the child")?;
    }
    Ok(())
}

/// Reverses [`charge_child`] for a child that ended before it got its command, so that retrying after a restart of the
/// services costs no budget. The caller must hold the lock on `live`.
pub(crate) fn refund_child(live: &LiveRuns, child: &RunRecord, home: &Home) -> Result<()> {
    if child.is_part_of_parent() {
        return Ok(());
    }
    for ancestor in ancestors(live, child) {
        let count = ancestor.id.spawn_count(home);
        let file = File::options().write(true).open(ancestor.id.spawn_count_file(home));
        file.and_then(|file| file.set_len(count.saturating_sub(1))).context("cannot refund the child")?;
    }
    Ok(())
}
