//! An error for work with the operating system: what was being done, to what, and the cause.

use std::fmt::Display;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

pub type Result<T, E = Error> = std::result::Result<T, E>;

pub trait Doing<T> {
    /// Turns a failure into "cannot WHAT: CAUSE".
    fn doing(self, what: impl Display) -> Result<T>;
}

impl<T, E: std::error::Error> Doing<T> for Result<T, E> {
    fn doing(self, what: impl Display) -> Result<T> {
        self.map_err(|error| {
            let causes = std::iter::successors(error.source(), |cause| cause.source());
            Error(causes.fold(format!("cannot {what}: {error}"), |text, cause| format!("{text}: {cause}")))
        })
    }
}

/// Locks a mutex whose data stays usable if a holder panics.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
