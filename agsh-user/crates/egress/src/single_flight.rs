//! Lets one request at a time renew a secret, and spares its source when renewals fail or do not help.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::request::Fault;

/// For this long after a failure, requests get the same error without another attempt.
const FAILURE_PAUSE: Duration = Duration::from_secs(5);
/// A server's 401 causes at most one renewal in this time, since a run can provoke any number of those.
const REJECTION_PAUSE: Duration = Duration::from_secs(30);

/// Why a secret is renewed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cause {
    /// It has no value yet, or its time is up.
    Due,
    /// A server has answered 401 to it.
    Rejected,
}

#[derive(Default)]
struct History {
    failure: Option<(Instant, String)>,
    last_rejection: Option<Instant>,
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
        if cause == Cause::Rejected {
            if history.last_rejection.is_some_and(|time| time.elapsed() < REJECTION_PAUSE) {
                return Ok(());
            }
            history.last_rejection = Some(Instant::now());
        }
        if let Some((time, message)) = &history.failure
            && time.elapsed() < FAILURE_PAUSE
        {
            return Err(Fault::Failed(message.clone()));
        }
        let renewed = renew.await;
        history.failure = renewed.as_ref().err().map(|fault| (Instant::now(), fault.message().into()));
        renewed
    }
}
