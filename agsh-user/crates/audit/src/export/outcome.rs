//! The result of an attempt to deliver a batch of events.

use std::time::Duration;

/// The result of one attempt to deliver a batch.
pub(crate) enum Outcome {
    Delivered,
    /// The consumer permanently rejected events. Holds their number (`None` for all) and the reason.
    Rejected(Option<u64>, String),
    /// A temporary failure. Holds the delay that the consumer requested, if any, and the reason.
    Retry(Option<Duration>, String),
    /// The consumer refuses this sender, whatever the batch contains.
    Refused(String),
}
