//! Events that the kernel and the gateway report about a run, which verbs include in their results.

use std::time::Duration;

use crate::refusal::Refusal;

/// The origin of denials from the resolver or the proxy, which cannot tell which of the run's commands made a request.
pub const ANY_ORIGIN: u32 = u32::MAX;

#[derive(Clone)]
pub enum Observation {
    /// An access was denied. `recoverable` marks a kind of denial that programs often work around.
    Denied {
        origin: u32,
        refusal: Box<Refusal>,
        recoverable: bool,
    },
    LimitHit(String),
    DenialsLost(u64),
    /// A secret was found in an HTTP response to one of the run's programs.
    Scrubbed(String),
}

/// Identifies the observations that belong to one job.
#[derive(Clone, Copy)]
pub(crate) struct JobOrigin {
    pub origin: u32,
    /// When the job started, on the clock of [`crate::Context::now`].
    pub since: Duration,
}
