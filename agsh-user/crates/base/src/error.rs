//! A general error type that records which operation failed and keeps the underlying cause.

use std::fmt::{self, Display};
use std::sync::Arc;

type Cause = dyn std::error::Error + Send + Sync;

/// An error message with an optional cause. The message includes the text of all its causes, since most errors reach
/// the user as a single string in a message or an event. The cause itself, such as an errno, is available as the
/// [`source`](std::error::Error::source).
#[derive(Clone, Debug)]
pub struct Error {
    text: String,
    cause: Option<Arc<Cause>>,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Creates an error that has no cause.
    pub fn new(message: impl Into<String>) -> Self {
        Self { text: message.into(), cause: None }
    }

    /// Creates an error that is displayed as "MESSAGE: CAUSE".
    pub fn with_cause(message: impl Display, cause: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self { text: format!("{message}: {}", describe(&cause)), cause: Some(Arc::new(cause)) }
    }

    /// Converts `cause` to this type without adding a message.
    pub fn wrap(cause: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self { text: describe(&cause), cause: Some(Arc::new(cause)) }
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.cause.as_deref()?)
    }
}

pub trait Context<T> {
    /// Adds a message that says what failed, such as "cannot open /dev/null", and keeps the error as the cause.
    fn context(self, message: impl Display) -> Result<T>;
}

impl<T, E: std::error::Error + Send + Sync + 'static> Context<T> for Result<T, E> {
    fn context(self, message: impl Display) -> Result<T> {
        self.map_err(|cause| Error::with_cause(message, cause))
    }
}

/// Joins the text of an error and of each of its causes. A cause that the text already contains is not repeated.
pub fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;
    use std::io;

    use super::*;

    fn failed_open() -> Error {
        Err::<(), _>(io::Error::from_raw_os_error(13)).context("cannot open /a").unwrap_err()
    }

    #[test]
    fn the_errno_survives_each_layer_of_context() {
        let error = Err::<(), _>(failed_open()).context("cannot start").unwrap_err();
        let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
        assert_eq!(causes.find_map(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error()), Some(13));
    }

    #[test]
    fn each_cause_is_described_once() {
        let error = anyhow::Error::from(failed_open()).context("cannot start");
        assert_eq!(describe(error.as_ref()), "cannot start: cannot open /a: Permission denied (os error 13)");
    }
}
