//! Freezes every run once programs on `security_*` functions cannot be relied on. LSM programs are never skipped,
//! and need no watching.
//!
//! The watchdog has a thread of its own, so that a stalled broker cannot delay it. It freezes the cgroup that holds all
//! runs, has the broker log the fault and pause each run, and thaws that cgroup once the kernel is safe again. The runs
//! stay paused until someone resumes them.

use std::sync::{Arc, Condvar, Mutex, PoisonError, mpsc};
use std::time::Duration;

use agsh_base::error::{Context as _, Result};
use agsh_base::home::Home;
use agsh_base::sync::lock;
use agsh_bpf::{Skips, kernel};
use agsh_ipc::check::Check;
use agsh_ipc::host_checks;
use agsh_ipc::refusal::Refusal;
use agsh_ipc::run::Tier;

use crate::event_loop::Notice;
use crate::grants;
use crate::state::Enforcer;

/// How long runs can go on after a fault. A look takes one system call for each program.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct Watchdog {
    state: Mutex<State>,
    has_programs: Condvar,
}

struct State {
    skips: Skips,
    /// Set from the moment that a fault is seen until the cgroup has been thawed.
    fault: Option<String>,
}

impl Watchdog {
    pub(crate) fn new(home: &Home) -> Self {
        Self { state: Mutex::new(State { skips: Skips::new(home), fault: None }), has_programs: Condvar::new() }
    }

    /// Also watches the programs that have been attached since the last call.
    pub(crate) fn follow(&self, home: &Home) -> Result<()> {
        lock(&self.state).skips.follow(home)?;
        self.has_programs.notify_all();
        Ok(())
    }

    /// Looks now, so that no run starts between a fault and the thread's next look.
    pub(crate) fn check(&self) -> Result<(), Refusal> {
        let state = lock(&self.state);
        let Some(fault) = state.fault.clone().or_else(|| state.skips.fault()) else { return Ok(()) };
        let detail = format!("bpf is not in the active LSM list, and agsh has frozen its runs: {fault}");
        let fix = format!(
            "try again under the preemption model none or voluntary, or {}",
            host_checks::how_to_activate_bpf()
        );
        Err(Check::failed("lsm", detail, fix).into())
    }

    fn wait_for_fault(&self) -> String {
        loop {
            let state = self.has_programs.wait_while(lock(&self.state), |state| state.skips.is_idle());
            let mut state = state.unwrap_or_else(PoisonError::into_inner);
            if let Some(fault) = state.skips.fault() {
                return state.fault.insert(fault).clone();
            }
            drop(state);
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}

/// For root's services. Programs that earlier services left are looked at before anything else is done with them.
pub(crate) fn start(enforcer: &Arc<Enforcer>) -> Result<()> {
    if host_checks::lsm_list().is_some_and(|list| host_checks::has_bpf(&list)) {
        return Ok(());
    }
    enforcer.watchdog.follow(&enforcer.home)?;
    if enforcer.watchdog.check().is_ok() {
        // Earlier services may have stopped during a fault, which has passed with no program skipped.
        kernel::freeze_all(&enforcer.home, false)?;
    }
    let enforcer = Arc::clone(enforcer);
    let watch = move || {
        loop {
            let fault = enforcer.watchdog.wait_for_fault();
            if contain(&enforcer, fault).is_err() {
                return;
            }
            recover(&enforcer);
        }
    };
    std::thread::Builder::new().spawn(watch).map(drop).context("cannot start a thread")
}

/// Returns once the fault is in the log and each run is paused, or with an error if the services are stopping.
fn contain(enforcer: &Enforcer, fault: String) -> Result<(), mpsc::RecvError> {
    if let Err(error) = kernel::freeze_all(&enforcer.home, true) {
        tracing::error!("ending every run, since they cannot be frozen: {error}");
        let runs: Vec<_> =
            lock(&enforcer.live).values().filter(|run| run.tier == Tier::Bpf).map(|run| run.id).collect();
        for id in runs {
            enforcer.notify(Notice::Unholdable(id));
        }
    }
    tracing::error!("froze every run of the bpf tier: {fault}");
    let (on_logged, logged) = mpsc::channel();
    enforcer.notify(Notice::HooksUnreliable(fault, on_logged));
    logged.recv()
}

fn recover(enforcer: &Arc<Enforcer>) {
    while lock(&enforcer.watchdog.state).skips.settle().is_err() {
        std::thread::sleep(POLL_INTERVAL);
    }
    if let Err(error) = kernel::freeze_all(&enforcer.home, false) {
        tracing::error!("{error}");
    }
    lock(&enforcer.watchdog.state).fault = None;
    enforcer.notify(Notice::HooksReliable);
    tracing::info!("the hooks can be relied on again; `agsh resume` lets a frozen run go on");
    // Services that started during the fault have yet to load the programs.
    let enforcer = Arc::clone(enforcer);
    let _ = std::thread::Builder::new().spawn(move || {
        enforcer.load_kernel();
        grants::finish_changes(&enforcer);
    });
}
