//! The requests and grants of one run.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use agsh_api::proto::CapabilityRequest;
use agsh_policy::{Causes, Evaluator, Grant, List};
use tokio::sync::watch;

/// What a run has requested, and the grants that it holds as a result.
#[derive(Default)]
pub(crate) struct RunRequests {
    /// The requests, oldest first, each in its last logged state.
    pub all: watch::Sender<Vec<CapabilityRequest>>,
    /// The grants as the enforcer last reported them, including those that have recently ended.
    pub grants: watch::Sender<Vec<Grant>>,
    /// The lists that the host's floor has gained since the run started.
    pub added_floor: Mutex<Vec<List>>,
    /// Signals each change to a request. A run shares it with its descendants, and it has a receiver while a person at
    /// the run's terminal attends to their requests.
    pub terminal: Arc<watch::Sender<()>>,
    /// The latest request for each destination to which a connection was held, by its manifest.
    pub held: tokio::sync::Mutex<BTreeMap<String, String>>,
    /// Held from deciding on a change until both the log and the enforcer have it.
    pub write_lock: tokio::sync::Mutex<()>,
    /// Held while the run's evaluator is replaced, so that an older one cannot overwrite a newer one.
    pub applying: Mutex<()>,
    /// Held while the worker is sent the approved commands, for the same reason.
    pub sending_tickets: tokio::sync::Mutex<()>,
    /// The evaluators that were built last, newest first.
    pub evaluator_cache: Mutex<VecDeque<(Circumstances, Arc<Evaluator>)>>,
}

/// What sets a process's rights apart from the manifest: its grants, its rules for programs, and the thrown switches.
pub(crate) type Circumstances = (Vec<Grant>, u8, Causes);
