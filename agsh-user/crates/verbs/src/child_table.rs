//! The child runs that a run has started with `spawn_agent`.

use std::collections::VecDeque;
use std::sync::Mutex;

use agsh_base::sync::lock;
use agsh_ipc::run::RunId;

/// The limit on children that a run can still wait for. The worker keeps the output of fewer jobs than this.
const MAX_CHILDREN: usize = 1024;

/// Each child's run id and the id of the job that runs its caller, oldest first.
#[derive(Default)]
pub struct Children(Mutex<VecDeque<(RunId, String)>>);

impl Children {
    pub(crate) fn add(&self, child: RunId, job_id: String) {
        let mut children = lock(&self.0);
        if children.len() == MAX_CHILDREN {
            children.pop_front();
        }
        children.push_back((child, job_id));
    }

    /// Returns the child with the id `run_id`, and the id of its caller's job.
    pub(crate) fn find(&self, run_id: &str) -> Option<(RunId, String)> {
        lock(&self.0).iter().find(|(child, _)| child.to_string() == run_id).cloned()
    }
}
