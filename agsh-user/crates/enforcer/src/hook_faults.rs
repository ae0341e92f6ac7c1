//! Freezes every run when the [watchdog](crate::watchdog) finds that the hooks cannot be relied on.
//!
//! This has a thread of its own, so that a stalled broker cannot delay it. It freezes the parent cgroup of all runs,
//! has the broker log the fault and pause each run, and thaws that cgroup once the kernel is safe again. The runs stay
//! paused until someone resumes them.

use std::sync::{Arc, mpsc};

use agsh_base::error::{Context as _, Result};
use agsh_base::sync::lock;
use agsh_bpf::freeze_all;
use agsh_ipc::kernel;
use agsh_ipc::run::Tier;

use crate::grants;
use crate::notice::Notice;
use crate::state::Enforcer;

/// Starts the thread, unless `bpf` is an active LSM. It needs root. Call it before the programs are loaded, so that
/// those that earlier services left are checked before they are reused or replaced.
pub(crate) fn start(enforcer: &Arc<Enforcer>) -> Result<()> {
    if kernel::lsm_list().is_some_and(|list| kernel::has_bpf(&list)) {
        return Ok(());
    }
    enforcer.watchdog.watch_pinned(&enforcer.home)?;
    if enforcer.watchdog.check().is_ok() {
        // Earlier services may have stopped during a fault, which has since passed without a skipped program.
        freeze_all(&enforcer.home, false)?;
    }
    let enforcer = Arc::clone(enforcer);
    std::thread::Builder::new().spawn(move || watch(&enforcer)).context("cannot start a thread")?;
    Ok(())
}

fn watch(enforcer: &Arc<Enforcer>) {
    loop {
        let fault = enforcer.watchdog.wait_for_fault();
        if contain(enforcer, fault).is_err() {
            return;
        }
        recover(enforcer);
    }
}

/// Freezes all runs. Returns once the fault is in the log and each run is paused, or with an error if the services are
/// stopping.
fn contain(enforcer: &Enforcer, fault: String) -> Result<(), mpsc::RecvError> {
    if let Err(error) = freeze_all(&enforcer.home, true) {
        tracing::error!("ending every run, since they cannot be frozen: {error}");
        let runs: Vec<_> =
            lock(&enforcer.live).values().filter(|run| run.tier == Tier::Bpf).map(|run| run.id).collect();
        for id in runs {
            enforcer.notify(Notice::Kill(id));
        }
    }
    tracing::error!("froze every run of the bpf tier: {fault}");
    let (on_logged, logged) = mpsc::channel();
    enforcer.notify(Notice::HooksUnreliable(fault, on_logged));
    logged.recv()
}

/// Waits until the kernel is safe again, and then thaws the parent cgroup and lets new runs start.
fn recover(enforcer: &Arc<Enforcer>) {
    enforcer.watchdog.wait_until_safe();
    if let Err(error) = freeze_all(&enforcer.home, false) {
        tracing::error!("{error}");
    }
    enforcer.watchdog.clear_fault();
    enforcer.notify(Notice::HooksReliable);
    tracing::info!("the hooks can be relied on again; `agsh resume` lets a frozen run go on");
    // Services that started during the fault have not loaded the programs yet.
    let enforcer = Arc::clone(enforcer);
    let _ = std::thread::Builder::new().spawn(move || {
        enforcer.load_kernel_or_log();
        grants::finish_interrupted_changes(&enforcer);
    });
}
