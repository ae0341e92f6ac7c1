//! Tracks whether the programs on `security_*` functions can be relied on. LSM programs are never skipped, and are not
//! watched. [`hook_faults`](crate::hook_faults) acts on a fault.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use agsh_base::error::Result;
use agsh_base::home::Home;
use agsh_base::sync::lock;
use agsh_bpf::SkipDetector;
use agsh_ipc::check::Check;
use agsh_ipc::host_checks;
use agsh_ipc::refusal::Refusal;

/// How often to check for a fault, and so how long runs can go on after one. A check takes a system call per program.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct Watchdog {
    state: Mutex<State>,
    /// Notified when there may be programs to watch.
    has_programs: Condvar,
}

struct State {
    detector: SkipDetector,
    /// Set from the moment that a fault is seen until the parent cgroup has been thawed.
    fault: Option<String>,
}

impl Watchdog {
    pub(crate) fn new(home: &Home) -> Self {
        let state = State { detector: SkipDetector::new(home), fault: None };
        Self { state: Mutex::new(state), has_programs: Condvar::new() }
    }

    /// Starts to watch the programs that have been attached since the last call.
    pub(crate) fn watch_pinned(&self, home: &Home) -> Result<()> {
        lock(&self.state).detector.watch_pinned(home)?;
        self.has_programs.notify_all();
        Ok(())
    }

    /// Checks for a fault right now, so that no run starts between a fault and the next poll.
    pub(crate) fn check(&self) -> Result<(), Refusal> {
        let state = lock(&self.state);
        let Some(fault) = state.fault.clone().or_else(|| state.detector.fault()) else { return Ok(()) };
        let detail = format!("bpf is not in the active LSM list, and agsh has frozen its runs: {fault}");
        let fix = format!(
            "try again under the preemption model none or voluntary, or {}",
            host_checks::how_to_activate_bpf()
        );
        Err(Check::failed("lsm", detail, fix).into())
    }

    /// Blocks until there is a fault, and returns its reason. [`Self::check`] then fails until [`Self::clear_fault`].
    pub(crate) fn wait_for_fault(&self) -> String {
        loop {
            let state = self.has_programs.wait_while(lock(&self.state), |state| state.detector.is_empty());
            let mut state = state.unwrap_or_else(PoisonError::into_inner);
            if let Some(fault) = state.detector.fault() {
                state.fault = Some(fault.clone());
                return fault;
            }
            drop(state);
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    /// Blocks until the kernel is unable to skip a program, and marks all skips so far as handled.
    pub(crate) fn wait_until_safe(&self) {
        while lock(&self.state).detector.reset().is_err() {
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    pub(crate) fn clear_fault(&self) {
        lock(&self.state).fault = None;
    }
}
