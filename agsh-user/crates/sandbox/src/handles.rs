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

/// The descriptors and state that a worker keeps from before it was confined.
pub struct WorkerHandles {
    pub run: RunId,
    pub rules: Arc<Rules>,
    pub tier: Tier,
    /// The socket to the run's caller.
    pub control: UnixStream,
    /// The listener on which the broker connects.
    pub listener: UnixListener,
    /// The file in which the worker records how the run ended.
    pub ending: File,
    pub terminal: Option<OpenptyResult>,
    /// The open `/proc` directory, which the manifest need not grant.
    pub processes: Option<Dir>,
    /// Set in the Landlock tier.
    pub landlock_handles: Option<LandlockHandles>,
    /// The seccomp listener that receives git's intercepted calls. It is `None` if they are not intercepted.
    pub seccomp_listener: Option<Listener>,
    /// Whether the worker makes git's changes to guarded files. Otherwise the listener is only for programs.
    pub vets_git: bool,
    /// Whether a program must not start unless the worker has matched it against `[[programs]]`.
    pub watches_programs: bool,
    /// A further seccomp filter, to be installed on every thread and process of the run except the thread that answers
    /// the intercepted calls.
    pub supervisor_filter: Option<Filter>,
    /// In the Landlock tier, the root directory of the host's mount namespace, which has none of the run's mounts.
    pub unmounted_root: Option<OwnedFd>,
    pub covered: Vec<Covered>,
    pub gateway: Option<Gateway>,
    pub parent: Option<Parent>,
}

/// What a worker of the Landlock tier needs in order to do the checks and the clean-up that the kernel does in the bpf
/// tier.
pub struct LandlockHandles {
    pub evaluator: Evaluator,
    /// The directory that the run uses in place of a private `/tmp`.
    pub temporary: PathBuf,
    /// A Landlock ruleset to apply to each program that the worker starts, which keeps it from signalling the worker.
    pub child_domain: Option<OwnedFd>,
}

/// The sockets of the run's resolver and proxy, and the listener on which a broker asks for them.
pub struct Gateway {
    pub listener: UnixListener,
    pub sockets: Vec<OwnedFd>,
}

impl Gateway {
    /// Accepts one connection from a broker, and sends it the sockets. This needs no thread, so it works even in a run
    /// that is at its limit on processes.
    pub fn send_sockets(&self) {
        if let Ok((broker, _)) = self.listener.accept() {
            let _ = wire::send_with(&broker, &(), &self.sockets.iter().map(OwnedFd::as_fd).collect::<Vec<_>>());
        }
    }
}

/// A git configuration file that a stand-in hides. Both files were opened before the rules applied, and the run has no
/// path to the real one.
pub struct Covered {
    pub path: PathBuf,
    pub real: File,
    /// The stand-in, which the run sees at `path`.
    pub shown: File,
}
