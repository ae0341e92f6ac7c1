//! Supervises the live runs for the event loop: reaps their workers, kills those that must end, and cleans up after
//! each once its end is in the log.

use std::os::fd::{AsFd as _, BorrowedFd};
use std::sync::Arc;
use std::thread::JoinHandle;

use agsh_base::home::Home;
use agsh_bpf::Kernel;
use agsh_ipc::ending::Reason;
use agsh_ipc::run::RunId;

use crate::state::Enforcer;
use crate::watched_run::WatchedRun;

pub(crate) struct Supervisor {
    /// Each run whose end is not in the log yet. A parent comes before its children.
    pub runs: Vec<WatchedRun>,
    /// The threads that are cleaning up after ended runs.
    removals: Vec<JoinHandle<()>>,
}

impl Supervisor {
    pub(crate) fn new(runs: Vec<WatchedRun>) -> Self {
        Self { runs, removals: Vec::new() }
    }

    pub(crate) fn get_mut(&mut self, id: RunId) -> Option<&mut WatchedRun> {
        self.runs.iter_mut().find(|run| run.record.id == id)
    }

    /// Returns the pidfd of each worker that has not been reaped.
    pub(crate) fn worker_fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.runs.iter().filter_map(|run| run.worker.as_ref()).map(|worker| worker.as_fd())
    }

    /// Reaps the workers that have exited. `has_exited` has an item for each of [`Self::worker_fds`], in that order.
    pub(crate) fn reap(&mut self, has_exited: impl Iterator<Item = bool>) {
        let running = self.runs.iter_mut().filter(|run| run.worker.is_some());
        for (run, has_exited) in running.zip(has_exited) {
            if has_exited {
                run.reap();
            }
        }
    }

    pub(crate) fn kill(&mut self, id: RunId) {
        if let Some(run) = self.get_mut(id) {
            run.kill(Reason::Killed);
        }
    }

    /// Kills each run whose parent has ended. A child normally ends by itself when its caller does, but the caller may
    /// have passed its socket on to another process.
    pub(crate) fn kill_orphans(&mut self) {
        let is_alive = |id| self.runs.iter().any(|run| run.record.id == id && run.worker.is_some());
        let is_orphan =
            |run: &&WatchedRun| run.worker.is_some() && run.record.parent_id().is_some_and(|parent| !is_alive(parent));
        let orphans: Vec<_> = self.runs.iter().filter(is_orphan).map(|run| run.record.id).collect();
        for id in orphans {
            self.kill(id);
        }
    }

    pub(crate) fn kill_overdue(&mut self) {
        for run in &mut self.runs {
            run.kill_if_overdue();
        }
    }

    /// Fails every launch that is waiting for its start to be logged.
    pub(crate) fn fail_waiting_launches(&mut self, reason: &str) {
        for run in &mut self.runs {
            if let Some(launch) = run.on_logged.take() {
                let _ = launch.send(Err(reason.into()));
            }
        }
    }

    /// Cleans up after the runs in `ended`, whose ends are in the log. Each gets a thread, since removing a table waits
    /// for the kernel, and other runs' events must not wait with it.
    pub(crate) fn remove(&mut self, ended: &[RunId], enforcer: &Arc<Enforcer>, kernel: Option<&Arc<Kernel>>) {
        self.note_engines(ended, &enforcer.home);
        self.removals.retain(|removal| !removal.is_finished());
        for run in self.runs.extract_if(.., |run| ended.contains(&run.record.id)) {
            let enforcer = Arc::clone(enforcer);
            let kernel = kernel.cloned();
            let remove = move || run.remove(&enforcer.home, &enforcer.live, kernel.as_deref());
            match std::thread::Builder::new().spawn(remove) {
                Ok(removal) => self.removals.push(removal),
                Err(error) => tracing::warn!("cannot remove a run until the next start: {error}"),
            }
        }
    }

    /// Marks the parent of each engine in `ended` that got a command, so that the parent is not refunded as a child
    /// that never ran.
    fn note_engines(&mut self, ended: &[RunId], home: &Home) {
        let mut parents = Vec::new();
        for run in &self.runs {
            if ended.contains(&run.record.id) && run.record.is_engine() && !run.ending(home).never_started() {
                parents.push(run.record.parent_id());
            }
        }
        for run in &mut self.runs {
            run.has_run_an_engine |= parents.contains(&Some(run.record.id));
        }
    }

    pub(crate) fn wait_for_removals(self) {
        for removal in self.removals {
            let _ = removal.join();
        }
    }
}
