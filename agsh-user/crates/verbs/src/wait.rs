//! Limits on how long a verb may be asked to wait.

use std::time::Duration;

/// Longer work belongs in a background job. This also bounds how long a client that has vanished can hold one of the
/// run's connections.
pub(crate) const MAX_WAIT_SECONDS: u32 = 3600;

/// Clamps a `wait_seconds` argument. A shorter wait is harmless, because the client can call again.
pub(crate) fn capped_wait(seconds: u64) -> Duration {
    Duration::from_secs(seconds.min(MAX_WAIT_SECONDS.into()))
}

/// Validates a `timeout_seconds` argument. It is not clamped, because a shorter timeout than requested would abort the
/// work.
pub(crate) fn check_timeout(seconds: Option<u32>) -> Result<(), String> {
    if seconds.is_some_and(|seconds| !(1..=MAX_WAIT_SECONDS).contains(&seconds)) {
        return Err(format!("timeout_seconds must be from 1 to {MAX_WAIT_SECONDS}"));
    }
    Ok(())
}

pub(crate) fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
