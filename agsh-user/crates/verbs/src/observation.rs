//! Events that the kernel and the gateway report about a run, which verbs include in their results.

use std::time::Duration;

use crate::refusal::Refusal;

/// The origin of a denial by the resolver or the proxy, which cannot tell one of the run's commands from another.
pub const ANY_ORIGIN: u32 = u32::MAX;

#[derive(Clone)]
pub enum Observation {
    /// `recoverable` marks a refusal that programs often work around.
    Denied {
        origin: u32,
        refusal: Refusal,
        recoverable: bool,
    },
    LimitHit(String),
    DenialsLost(u64),
    /// A secret was found in a reply to one of the run's programs.
    Scrubbed(String),
}

/// Where to look for what the kernel saw of a job.
#[derive(Clone, Copy)]
pub(crate) struct JobOrigin {
    pub origin: u32,
    /// On the clock of [`Context::now`].
    pub since: Duration,
}
