//! Pauses and resumes every process of a run. The kernel holds that state, so it outlasts the services.

use std::collections::BTreeSet;

use agsh_base::error::Result;
use agsh_bpf::Cgroup;
use agsh_ipc::run::{RunRecord, Tier};
use agsh_sys::peer::ProcessId;
use nix::sys::signal::Signal;

/// How often `/proc` is scanned for processes that are not stopped yet. Each scan delays every run's events, and only a
/// run that is still forking needs more than two.
const MAX_SCANS: usize = 16;

pub(crate) fn set(run: &RunRecord, paused: bool) -> Result<()> {
    match run.tier {
        Tier::Bpf => freeze(run, paused)?,
        Tier::Landlock if paused => stop(run.worker),
        // A run that is not paused gets no `SIGCONT`, which would also wake processes that its own user has stopped.
        Tier::Landlock if run.worker.is_stopped() => resume(run.worker),
        Tier::Landlock => {}
    }
    Ok(())
}

/// Freezes or thaws the run's cgroup. It is found through the worker, so this works even if the BPF programs could not
/// be loaded.
fn freeze(run: &RunRecord, frozen: bool) -> Result<()> {
    match run.worker.sandbox() {
        Some(path) => Cgroup::open(path)?.freeze(frozen),
        None => Ok(()),
    }
}

fn send(process: ProcessId, signal: Signal) {
    // A process that has exited needs no signal.
    if let Some(process) = process.open() {
        let _ = process.signal(signal);
    }
}

/// Stops the worker and its descendants. Parents are stopped first and resumed last, so that none sees its child stop.
fn stop(worker: ProcessId) {
    let mut stopped = BTreeSet::new();
    for _ in 0..MAX_SCANS {
        let new: Vec<_> = worker.with_descendants().into_iter().filter(|process| stopped.insert(process.pid)).collect();
        if new.is_empty() {
            break;
        }
        for process in new {
            send(process, Signal::SIGSTOP);
        }
    }
}

fn resume(worker: ProcessId) {
    for process in worker.with_descendants().into_iter().rev() {
        send(process, Signal::SIGCONT);
    }
}
