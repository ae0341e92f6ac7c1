//! How long a verb may be asked to wait.

use std::time::Duration;

/// Longer work is for a job. A client that has gone without a word holds one of the run's connections no longer.
pub(crate) const MAX_WAIT_SECONDS: u32 = 3600;

/// For `wait_seconds`, where the caller can always ask again.
pub(crate) fn capped_wait(seconds: u64) -> Duration {
    Duration::from_secs(seconds.min(MAX_WAIT_SECONDS.into()))
}

/// For `timeout_seconds`, where less time than was asked for would end the work.
pub(crate) fn check_timeout(seconds: Option<u32>) -> Result<(), String> {
    if seconds.is_some_and(|seconds| !(1..=MAX_WAIT_SECONDS).contains(&seconds)) {
        return Err(format!("timeout_seconds must be from 1 to {MAX_WAIT_SECONDS}"));
    }
    Ok(())
}

pub(crate) fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
