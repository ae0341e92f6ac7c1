//! The API behind the human door. Every method of [`ControlApi`] checks the principal's rights itself, so that gRPC and
//! the board cannot enforce different rules.

use std::sync::Arc;
use std::time::Duration;

use agsh_audit::Log;
use agsh_base::error::{self, Context as _};
use agsh_base::home::Home;
use agsh_egress::Egress;

use crate::broker::Broker;
use crate::error::ControlError;

pub use crate::random::random_hex;

/// This is longer than any single wait for the disk or the enforcer, since each of those has a more specific error.
const REQUEST_TIMEOUT: Duration = Duration::from_mins(2);

/// A handle on the broker for the servers. Its methods are defined in the module of the feature that they serve.
#[derive(Clone)]
pub struct ControlApi(pub(crate) Arc<Broker>);

impl ControlApi {
    /// Returns a broker with no runs and no enforcer, and its log, for the servers' tests.
    pub fn standalone(home: &Home) -> error::Result<(Self, Log)> {
        let (outbox, _) = tokio::sync::mpsc::unbounded_channel();
        let broker = Broker::open(home.clone(), Egress::new(home, [].into(), &[]), outbox)?;
        let log = broker.log.clone();
        Ok((Self(Arc::new(broker)), log))
    }
}

/// Runs `change` in a task of its own, so that a caller who disconnects cannot cancel it halfway and leave the log and
/// the kernel inconsistent.
pub(crate) async fn run_to_completion<T: Send + 'static>(
    change: impl Future<Output = Result<T, ControlError>> + Send + 'static,
) -> Result<T, ControlError> {
    tokio::spawn(change).await.context("cannot finish the change")?
}

/// Stops waiting for `answer` after the request timeout. A change that has begun may still complete. For a stream, only
/// its start has to come in time.
pub async fn with_request_timeout<T>(answer: impl Future<Output = T>) -> Result<T, ControlError> {
    tokio::time::timeout(REQUEST_TIMEOUT, answer).await.map_err(|_| {
        let seconds = REQUEST_TIMEOUT.as_secs();
        ControlError::Unavailable(format!("agsh has not finished the request in {seconds} s; it may still take effect"))
    })
}
