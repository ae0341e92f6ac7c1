//! The requests and grants of one run.

use std::sync::{Arc, Mutex};

use agsh_api::proto::CapabilityRequest;
use agsh_policy::{Evaluator, Grant};
use tokio::sync::watch;

/// What a run has asked for, and what it holds by that.
#[derive(Default)]
pub(crate) struct RunRequests {
    /// The oldest first, each as it was last logged.
    pub all: watch::Sender<Vec<CapabilityRequest>>,
    /// The enforcer's word, with grants that have lately ended.
    pub grants: watch::Sender<Vec<Grant>>,
    /// Held from deciding on a change until the log and the enforcer have it.
    pub write_lock: tokio::sync::Mutex<()>,
    /// Held while rules are put in force, so that older ones cannot overwrite newer.
    pub applying: Mutex<()>,
    /// The last rules that were worked out, and the grants in them.
    pub evaluator_cache: Mutex<Option<(Vec<Grant>, Arc<Evaluator>)>>,
}
