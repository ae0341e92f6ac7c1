//! The broker as the human door sees it. Every method of [`ControlApi`] checks the person's rights itself, so
//! gRPC and the board cannot differ.

use std::sync::Arc;
use std::time::Duration;

use agsh_audit::Log;
use agsh_base::error::{self, Context as _};
use agsh_base::home::Home;
use agsh_egress::Egress;

use crate::broker::Broker;
use crate::error::ControlError;
pub use crate::error::quoted;
pub use crate::random::random_hex;

/// Longer than any one wait for the disk or the enforcer, each of which has a better error.
const REQUEST_TIMEOUT: Duration = Duration::from_mins(2);

/// Its methods are in the file of their subject.
#[derive(Clone)]
pub struct ControlApi(pub(crate) Arc<Broker>);

impl ControlApi {
    /// A broker with no runs and no enforcer, and its log. The tests of the servers use it.
    pub fn standalone(home: &Home) -> error::Result<(Self, Log)> {
        let (outbox, _) = tokio::sync::mpsc::unbounded_channel();
        let broker = Broker::open(home.clone(), Egress::new(home, [].into(), &[]), outbox)?;
        let log = broker.log.clone();
        Ok((Self(Arc::new(broker)), log))
    }
}

/// In a task of its own, so that a caller who hangs up cannot leave the log and the kernel at odds.
pub(crate) async fn run_to_completion<T: Send + 'static>(
    change: impl Future<Output = Result<T, ControlError>> + Send + 'static,
) -> Result<T, ControlError> {
    tokio::spawn(change).await.context("cannot finish the change")?
}

/// Ends the wait for a request's answer, though not a change that it has begun. A stream need only have started.
pub async fn in_time<T>(answer: impl Future<Output = T>) -> Result<T, ControlError> {
    tokio::time::timeout(REQUEST_TIMEOUT, answer).await.map_err(|_| {
        let seconds = REQUEST_TIMEOUT.as_secs();
        ControlError::Unavailable(format!("agsh has not finished the request in {seconds} s; it may still take effect"))
    })
}
