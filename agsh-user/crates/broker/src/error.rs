//! The errors that the control API returns. Each variant maps to one gRPC status code.

use agsh_audit::Error;
use agsh_base::error;
use agsh_compare::TooLong;
use agsh_verbs::Failure;
use tonic::Status;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ControlError {
    /// The caller is not authenticated: there is no token, or it is unknown, expired or revoked.
    #[error("{0}")]
    Unauthenticated(String),
    #[error("{0}")]
    Denied(String),
    /// Also returned for an object of another user, so that the answer does not reveal that it exists.
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Invalid(String),
    /// The request is valid, but cannot be carried out in the current state.
    #[error("{0}")]
    Conflict(String),
    /// A quota or a rate limit was reached.
    #[error("{0}")]
    Exhausted(String),
    /// Stored data is corrupt, so retrying will not help.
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

impl From<TooLong> for ControlError {
    fn from(error: TooLong) -> Self {
        Self::Invalid(error.to_string())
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

impl From<ControlError> for Failure {
    fn from(error: ControlError) -> Self {
        Self::Error(error.to_string())
    }
}
