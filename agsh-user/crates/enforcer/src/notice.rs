//! The messages that the enforcer's other threads send to its event loop.

use std::sync::{Arc, mpsc};

use agsh_bpf::{EventRing, Kernel};
use agsh_ipc::batch::{Answer, Refused};
use agsh_ipc::run::{RunId, RunRecord};

use crate::watched_run::WatchedRun;

pub(crate) enum Notice {
    /// The BPF programs have been loaded, and their events can be read.
    KernelLoaded(Arc<Kernel>, EventRing),
    /// A run has started, and the event loop takes it over.
    Started(WatchedRun),
    Refused(Refused),
    /// A run's grants or its floor have changed. This is its new record.
    GrantsChanged(Arc<RunRecord>),
    /// The result of the broker's request with this number.
    Answered(u64, Answer),
    /// The run must be killed, since its manifest and grants cannot be enforced.
    Kill(RunId),
    /// The hooks cannot be relied on, for this reason. The event loop sends on the channel once the broker has logged
    /// that and has paused each run of the bpf tier.
    HooksUnreliable(String, mpsc::Sender<()>),
    HooksReliable,
}
