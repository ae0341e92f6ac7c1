//! Polls file descriptors until a deadline.

use std::time::{Duration, Instant};

use agsh_base::error::{Context as _, Result};
use agsh_sys::wire;
use nix::poll::{PollFd, PollTimeout, poll};

/// Blocks until one of `fds` is ready. Returns false if the deadline passes first.
pub(crate) fn poll_until(fds: &mut [PollFd<'_>], deadline: Option<Instant>) -> Result<bool> {
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if left == Some(Duration::ZERO) {
            return Ok(false);
        }
        let rounded_up = |left| PollTimeout::try_from(left + Duration::from_millis(1)).unwrap_or(PollTimeout::MAX);
        if wire::retry(|| poll(fds, left.map_or(PollTimeout::NONE, rounded_up))).context("cannot wait")? > 0 {
            return Ok(true);
        }
    }
}
