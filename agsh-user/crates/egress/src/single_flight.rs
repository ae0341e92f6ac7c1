//! Lets one request at a time renew a secret, and spares its source when renewals fail or do not help.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::request::Fault;

/// For this long after a failure, requests get the same error without another attempt.
const FAILURE_PAUSE: Duration = Duration::from_secs(5);
/// A run can provoke any number of 401s and ask for any number of refreshes. Each kind causes one renewal in this time.
const PROVOKED_PAUSE: Duration = Duration::from_secs(30);

/// Why a secret is renewed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cause {
    /// It has no value yet, or its time is up.
    Due,
    /// A server has answered 401 to it.
    Rejected,
    /// The run has asked for a refresh.
    Requested,
}

#[derive(Default)]
struct History {
    failure: Option<(Instant, String)>,
    last_provoked: BTreeMap<Cause, Instant>,
}

#[derive(Default)]
pub(crate) struct SingleFlight(tokio::sync::Mutex<BTreeMap<String, History>>);

impl SingleFlight {
    /// Waits for any other renewal, and then awaits `renew`, which must first check that it is still needed.
    pub(crate) async fn run(
        &self,
        name: &str,
        cause: Cause,
        renew: impl Future<Output = Result<(), Fault>>,
    ) -> Result<(), Fault> {
        let mut histories = self.0.lock().await;
        let history = histories.entry(name.into()).or_default();
        let is_paused = history.last_provoked.get(&cause).is_some_and(|time| time.elapsed() < PROVOKED_PAUSE);
        match &history.failure {
            Some((time, message)) if time.elapsed() < FAILURE_PAUSE || (is_paused && cause == Cause::Requested) => {
                return Err(Fault::Failed(message.clone()));
            }
            _ if is_paused => return Ok(()),
            _ if cause == Cause::Due => {}
            _ => drop(history.last_provoked.insert(cause, Instant::now())),
        }
        let renewed = renew.await;
        history.failure = renewed.as_ref().err().map(|fault| (Instant::now(), fault.message().into()));
        renewed
    }
}
