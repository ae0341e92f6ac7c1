//! The state of all triggers. Other files of this directory extend [`Triggers`] with its operations.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use agsh_api::proto::Trigger;
use agsh_audit::Log;
use agsh_base::fairness::Throttle;
use agsh_base::home::Home;
use agsh_base::sync::lock;
use agsh_base::text;
use agsh_base::text::quoted;
use agsh_triggers::store::StoredTrigger;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio_util::sync::CancellationToken;

use crate::error::ControlError;
use crate::log_readers::LogReaders;
use crate::run_table::RunTable;
use crate::stored_launches::LaunchClient;
use crate::triggers::depth::EndedRuns;

pub(crate) struct Triggers {
    pub home: Home,
    pub log: Log,
    pub runs: Arc<RunTable>,
    pub readers: Arc<LogReaders>,
    pub launches: LaunchClient,
    pub armed: Mutex<BTreeMap<(u32, String), Arc<ArmedTrigger>>>,
    pub write_lock: tokio::sync::Mutex<()>,
    pub ended: EndedRuns,
    /// For each user, one permit for each byte of input that waiting firings may still hold.
    pub input_budgets: Mutex<BTreeMap<u32, Arc<Semaphore>>>,
}

/// A trigger whose tasks are running.
pub(crate) struct ArmedTrigger {
    pub uid: u32,
    pub name: String,
    pub stored: Mutex<StoredTrigger>,
    pub causes: mpsc::Sender<(Cause, OwnedSemaphorePermit)>,
    /// The number of firings that are queued or running.
    pub pending: watch::Sender<usize>,
    /// The times at which firings were queued during the last hour.
    pub recent_firings: Mutex<VecDeque<Instant>>,
    /// The hashes of the signed webhook bodies that were recently accepted, to detect a replay.
    pub signed: Mutex<VecDeque<(Instant, [u8; 32])>>,
    pub skips: Throttle<String>,
    pub removed: CancellationToken,
}

/// The reason for one firing of a trigger.
pub(crate) struct Cause {
    pub what: String,
    /// The text for the run's standard input.
    pub input: String,
    /// The firing's position in a chain of firings, counted from 1.
    pub depth: u32,
    /// The sequence number of the event that caused the firing, or 0.
    pub seq: u64,
}

impl Cause {
    /// Returns a cause that does not stem from a triggered run.
    pub(crate) fn new(what: String, input: String) -> Self {
        Self { what, input, depth: 1, seq: 0 }
    }
}

impl Triggers {
    pub(crate) fn new(home: &Home, log: &Log, runs: &Arc<RunTable>, readers: &Arc<LogReaders>) -> Self {
        Self {
            home: home.clone(),
            log: log.clone(),
            runs: Arc::clone(runs),
            readers: Arc::clone(readers),
            launches: LaunchClient::new(home),
            armed: Mutex::default(),
            write_lock: tokio::sync::Mutex::default(),
            ended: EndedRuns::default(),
            input_budgets: Mutex::default(),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.armed).is_empty()
    }

    pub(crate) fn get(&self, uid: u32, name: &str) -> Result<Arc<ArmedTrigger>, ControlError> {
        let found = lock(&self.armed).get(&(uid, name.into())).cloned();
        found.ok_or_else(|| ControlError::NotFound(format!("there is no trigger {}", quoted(name))))
    }

    pub(crate) fn of(&self, uid: u32) -> Vec<Arc<ArmedTrigger>> {
        lock(&self.armed).values().filter(|armed| armed.uid == uid).cloned().collect()
    }
}

impl ArmedTrigger {
    pub(crate) fn describe(&self) -> Trigger {
        lock(&self.stored).trigger.clone()
    }

    pub(crate) fn set_problem(&self, problem: &str) {
        lock(&self.stored).trigger.problem = text::clip(problem);
    }
}
