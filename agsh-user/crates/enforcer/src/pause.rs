//! Stops and restarts every process of a run. Either state is the kernel's, so it outlasts the services.

use std::collections::BTreeSet;

use agsh_base::error::Result;
use agsh_bpf::Cgroup;
use agsh_ipc::run::{RunRecord, Tier};
use agsh_sys::peer::ProcessId;
use nix::sys::signal::Signal;

/// Each look through `/proc` holds up every run's events. Only a run that is still forking needs more than two.
const MAX_LOOKS: usize = 16;

pub(crate) fn set(run: &RunRecord, paused: bool) -> Result<()> {
    match run.tier {
        Tier::Bpf => freeze(run, paused)?,
        Tier::Landlock if paused => stop(run.worker),
        // Otherwise this would also wake what the run's own user had stopped.
        Tier::Landlock if run.worker.is_stopped() => restart(run.worker),
        Tier::Landlock => {}
    }
    Ok(())
}

/// Goes by the worker's own cgroup, so that it works even if the BPF programs could not be loaded again.
fn freeze(run: &RunRecord, frozen: bool) -> Result<()> {
    run.worker.sandbox().map_or(Ok(()), |sandbox| Cgroup::open(sandbox)?.freeze(frozen))
}

fn send(process: ProcessId, signal: Signal) {
    // One that has ended needs no signal.
    let _ = process.open().map(|process| process.signal(signal));
}

/// Parents stop first and restart last, so that none sees a child of its own stopped.
fn stop(worker: ProcessId) {
    let mut stopped = BTreeSet::new();
    for _ in 0..MAX_LOOKS {
        let new: Vec<_> = worker.family().into_iter().filter(|process| stopped.insert(process.pid)).collect();
        if new.is_empty() {
            break;
        }
        for process in new {
            send(process, Signal::SIGSTOP);
        }
    }
}

fn restart(worker: ProcessId) {
    for process in worker.family().into_iter().rev() {
        send(process, Signal::SIGCONT);
    }
}
