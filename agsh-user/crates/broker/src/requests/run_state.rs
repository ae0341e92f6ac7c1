//! The requests and grants of one run.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use agsh_api::proto::CapabilityRequest;
use agsh_policy::{Evaluator, Grant, List};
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
    /// The evaluator that was built last, with the grants that it includes.
    pub evaluator_cache: Mutex<Option<(Vec<Grant>, Arc<Evaluator>)>>,
}
