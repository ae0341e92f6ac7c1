//! Locking that does not pass a panic on.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex whose data stays usable if a holder panics.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
