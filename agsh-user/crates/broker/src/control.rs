//! The broker as the human door sees it. Every method of [`ControlApi`] checks the person's rights itself, so
//! gRPC and the board cannot differ.

use std::sync::Arc;
use std::time::Duration;

use agsh_api::proto::Event;
use agsh_api::proto::event::Kind;
use agsh_audit::{Error, Log};
use agsh_base::error::{self, Context as _};
use agsh_base::home::Home;
use agsh_base::text;
use agsh_compare::TooLong;
use agsh_egress::Egress;
use tonic::Status;

use crate::broker::Broker;

/// An error travels in a header, of which clients accept only a few kilobytes.
const QUOTED_CHARS: usize = 64;
/// Longer than any one wait for the disk or the enforcer, each of which has a better error.
const REQUEST_TIMEOUT: Duration = Duration::from_mins(2);

/// Its methods are in the file of their subject.
#[derive(Clone)]
pub struct ControlApi(pub(super) Arc<Broker>);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ControlError {
    /// There is no telling who calls: no token, or one that is unknown or has ended.
    #[error("{0}")]
    Unauthenticated(String),
    #[error("{0}")]
    Denied(String),
    /// Also for what is another user's, so that the answer does not show that it exists.
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Invalid(String),
    /// The request is sound, but not in the present state.
    #[error("{0}")]
    Conflict(String),
    /// A limit was met.
    #[error("{0}")]
    Exhausted(String),
    /// Stored data is at fault, so trying again will not help.
    #[error("{0}")]
    Damaged(String),
    #[error("{0}")]
    Unavailable(String),
}

impl From<error::Error> for ControlError {
    fn from(error: error::Error) -> Self {
        Self::Unavailable(error.to_string())
    }
}

impl From<Error> for ControlError {
    fn from(error: Error) -> Self {
        match error {
            Error::Pruned { .. } => Self::Invalid(error.to_string()),
            _ if error.is_damage() => Self::Damaged(error.to_string()),
            _ => Self::Unavailable(error.to_string()),
        }
    }
}

impl From<rusqlite::Error> for ControlError {
    fn from(error: rusqlite::Error) -> Self {
        Self::Unavailable(format!("cannot use agsh's store: {error}"))
    }
}

/// A caller's own words, fit to repeat in an error.
pub fn quoted(input: &str) -> String {
    format!("`{}`", text::printable(&input.chars().take(QUOTED_CHARS).collect::<String>()))
}

/// An event that concerns a user and no run.
pub(super) fn event_of(uid: u32, kind: Kind) -> Event {
    Event { uid, kind: Some(kind), ..Event::default() }
}

/// In a task of its own, so that a caller who hangs up cannot leave the log and the kernel at odds.
pub(super) async fn to_the_end<T: Send + 'static>(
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

pub fn random_hex<const BYTES: usize>() -> Result<String, ControlError> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes)
        .map_err(|error| ControlError::Unavailable(format!("cannot get random bytes: {error}")))?;
    Ok(hex::encode(bytes))
}

impl From<TooLong> for ControlError {
    fn from(error: TooLong) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl ControlApi {
    /// A broker with no runs and no enforcer, and its log. The tests of the servers use it.
    pub fn standalone(home: &Home) -> error::Result<(Self, Log)> {
        let (outbox, _) = tokio::sync::mpsc::unbounded_channel();
        let broker = Broker::open(home.clone(), Egress::new(home, [].into(), &[]), outbox)?;
        let log = broker.log.clone();
        Ok((Self(Arc::new(broker)), log))
    }
}

impl From<ControlError> for Status {
    fn from(error: ControlError) -> Self {
        match error {
            ControlError::Unauthenticated(why) => Self::unauthenticated(why),
            ControlError::Denied(why) => Self::permission_denied(why),
            ControlError::NotFound(why) => Self::not_found(why),
            ControlError::Invalid(why) => Self::invalid_argument(why),
            ControlError::Conflict(why) => Self::failed_precondition(why),
            ControlError::Exhausted(why) => Self::resource_exhausted(why),
            ControlError::Damaged(why) => Self::data_loss(why),
            ControlError::Unavailable(why) => Self::unavailable(why),
        }
    }
}
