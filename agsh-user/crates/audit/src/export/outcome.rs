//! The result of an attempt to deliver a batch of events.

use std::time::Duration;

/// How one try at delivering a batch went.
pub(crate) enum Outcome {
    Delivered,
    /// The consumer will never take some of the events: how many, if not all, and why.
    Rejected(Option<u64>, String),
    /// With how long the consumer asked to be left alone.
    Retry(Option<Duration>, String),
    /// The consumer refuses this sender, whatever it sends.
    Refused(String),
}
