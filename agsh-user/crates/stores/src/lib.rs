//! What the broker keeps on disk besides the log: identities, messages and standing approvals.
#![forbid(unsafe_code)]

pub mod age_clock;
pub mod identities;
pub mod messages;
pub mod request_status;
pub mod standing;
pub mod validity;
