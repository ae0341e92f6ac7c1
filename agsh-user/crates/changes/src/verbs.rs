//! Answers the verbs by which a live run lists and undoes its own changes.

use std::collections::BTreeSet;

use agsh_base::text;
use agsh_jobs::changes::{LeftAlone, MAX_PATHS, Reply, Selection, UndoStep};
use anyhow::ensure;

use crate::history::History;
use crate::report;
use crate::store::Store;
use crate::undo::{self, Plan, Undo};

pub(crate) fn list(history: &History, run: &str) -> Reply {
    let changed =
        report::listed_changes(history, run).iter().take(MAX_PATHS).map(|net| net.describe(history)).collect();
    Reply { changed, ..Reply::default() }
}

/// Without `allowed`, only returns the steps.
pub(crate) fn undo(
    store: &Store,
    history: &History,
    run: &str,
    selection: &Selection,
    allowed: Option<Vec<UndoStep>>,
) -> anyhow::Result<Reply> {
    let undo = Undo { store, history, run, selection, earlier: undo::earlier_undos(store, history)?, force: false };
    let Plan { steps, left } = match allowed {
        Some(allowed) => undo::apply(&undo, &BTreeSet::from_iter(allowed))?,
        None => undo::plan(&undo)?,
    };
    ensure!(steps.len() <= MAX_PATHS, "one call may restore {MAX_PATHS} paths; name some of them in `paths`");
    let left = left
        .iter()
        .take(MAX_PATHS)
        .map(|left| LeftAlone { path: text::from_path(&left.path), why: left.reason.to_string() });
    Ok(Reply {
        steps: steps.iter().map(|step| step.rights(&history.header.scope)).collect(),
        left: left.collect(),
        changed: Vec::new(),
    })
}
