//! What the worker's jobs share.

use std::sync::Arc;
use std::time::{Duration, Instant};

use agsh_base::error::{Context as _, Result};
use agsh_ipc::rules::Rules;
use agsh_jobs::unfinished::Steps;
use agsh_policy::Limits;
use agsh_sys::wire;
use nix::poll::{PollFd, PollTimeout, poll};

use crate::background::Background;
use crate::children::Children;
use crate::sockets::Sockets;

/// What jobs share.
pub(crate) struct Worker {
    pub children: Children,
    pub sockets: Sockets,
    pub background: Background,
    pub steps: Steps,
    pub rules: Arc<Rules>,
}

impl Worker {
    pub(crate) fn limits(&self) -> &Limits {
        &self.rules.limits
    }
}

/// Returns false if the deadline came first.
pub(crate) fn wait(fds: &mut [PollFd<'_>], deadline: Option<Instant>) -> Result<bool> {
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
