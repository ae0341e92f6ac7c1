//! What the sandbox hands to the worker: everything that had to be opened before the process was confined.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;

use agsh_ipc::rules::Rules;
use agsh_ipc::run::{RunId, Tier};
use agsh_policy::Evaluator;
use agsh_sys::notify::Listener;
use agsh_sys::seccomp::Filter;
use agsh_sys::wire;
use nix::dir::Dir;
use nix::pty::OpenptyResult;

use crate::parent::Parent;

/// All that a worker has from before it was confined.
pub struct WorkerHandles {
    pub run: RunId,
    pub rules: Arc<Rules>,
    pub tier: Tier,
    /// The line to the caller.
    pub control: UnixStream,
    /// Where the broker connects.
    pub listener: UnixListener,
    pub ending: File,
    pub terminal: Option<OpenptyResult>,
    /// `/proc`, which the manifest need not grant.
    pub processes: Option<Dir>,
    pub duties: Option<LandlockDuties>,
    /// Where the calls that [`add_stops`] names wait.
    pub stopped_calls: Option<Listener>,
    /// For every thread and process of the run but the thread that answers those calls.
    pub supervisor_filter: Option<Filter>,
    /// In the Landlock tier, the root as it is without the run's own mounts.
    pub unmounted_root: Option<OwnedFd>,
    pub covered: Vec<Covered>,
    pub gateway: Option<Gateway>,
    pub parent: Option<Parent>,
}

/// What a worker of the Landlock tier needs, to do itself what the kernel does in the bpf tier.
pub struct LandlockDuties {
    pub evaluator: Evaluator,
    pub temporary: PathBuf,
    /// A Landlock ruleset for each program that the worker starts.
    pub child_domain: Option<OwnedFd>,
}

/// The sockets of the run's resolver and proxy, and where a broker comes for them.
pub struct Gateway {
    pub desk: UnixListener,
    pub sockets: Vec<OwnedFd>,
}

impl Gateway {
    /// It takes no thread, so it works even in a run that is at its limit of processes.
    pub fn lend(&self) {
        if let Ok((broker, _)) = self.desk.accept() {
            let _ = wire::send_with(&broker, &(), &self.sockets.iter().map(OwnedFd::as_fd).collect::<Vec<_>>());
        }
    }
}

/// Both files were opened before the rules applied, and no name leads the run to the real one.
pub struct Covered {
    pub path: PathBuf,
    pub real: File,
    pub shown: File,
}
