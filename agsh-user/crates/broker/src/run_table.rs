//! The table of live runs, with lookups of their parents and descendants.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use agsh_base::error::Result;
use agsh_base::sync::lock;
use agsh_ipc::run::{ParentRun, RunId, RunRecord};
use agsh_verbs::Failure;

use crate::run::Run;

#[derive(Default)]
pub(crate) struct RunTable {
    runs: Mutex<BTreeMap<RunId, Arc<Run>>>,
}

impl RunTable {
    pub(crate) fn insert(&self, run: Arc<Run>) {
        lock(&self.runs).insert(run.record().id, run);
    }

    pub(crate) fn remove(&self, id: RunId) {
        lock(&self.runs).remove(&id);
    }

    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.runs).is_empty()
    }

    pub(crate) fn get(&self, id: RunId) -> Option<Arc<Run>> {
        lock(&self.runs).get(&id).cloned()
    }

    pub(crate) fn find(&self, wanted: impl Fn(&RunRecord) -> bool) -> Option<Arc<Run>> {
        lock(&self.runs).values().find(|run| wanted(run.record())).cloned()
    }

    pub(crate) fn live(&self) -> Vec<Arc<Run>> {
        lock(&self.runs).values().cloned().collect()
    }

    pub(crate) fn parent_of(&self, child: &RunRecord) -> Option<Arc<Run>> {
        self.get(child.parent_id()?)
    }

    /// Returns the manifest hashes of `run` and its ancestors, which is the key of a standing approval. A parent
    /// chooses both a child's manifest and its command, so the child's hash alone does not identify what the approver
    /// has trusted.
    pub(crate) fn manifest_chain(&self, run: &Arc<Run>) -> String {
        let mut hashes = Vec::new();
        let mut has_unknown_parent = false;
        for run in std::iter::successors(Some(Arc::clone(run)), |run| self.parent_of(run.record())) {
            hashes.push(run.exact_sha256.clone());
            has_unknown_parent = run.record().parent.is_some();
        }
        // If an ancestor has just ended, the chain must not look like that of a run that a person started.
        if has_unknown_parent {
            hashes.push("unknown".into());
        }
        hashes.join(" ")
    }

    /// Returns `run` and its descendants, each after its parent.
    pub(crate) fn with_descendants(&self, run: &Arc<Run>) -> Vec<Arc<Run>> {
        let runs = lock(&self.runs);
        let mut family = vec![Arc::clone(run)];
        let mut visited = 0;
        while let Some(parent) = family.get(visited).map(|run| run.record().id) {
            family.extend(runs.values().filter(|run| run.record().parent_id() == Some(parent)).cloned());
            visited += 1;
        }
        family
    }

    /// Notifies the parent's call that is starting `child`, if there is one.
    pub(crate) fn announce_child(&self, child: &RunRecord) {
        /// This matches the number of calls that a run can have in progress.
        const MAX_STARTED_CHILDREN: usize = 256;
        if let Some((parent, ParentRun { call_id, .. })) = self.parent_of(child).zip(child.parent) {
            parent.started_children.send_modify(|started_children| {
                started_children.push_front((call_id, child.id));
                started_children.truncate(MAX_STARTED_CHILDREN);
            });
        }
    }

    pub(crate) fn require_live(&self, id: RunId) -> Result<Arc<Run>, Failure> {
        self.get(id).ok_or_else(|| Failure::Error("the run has ended".into()))
    }
}
