//! The verbs. Each turns typed arguments into a job for the run's worker, and shapes the result.
#![forbid(unsafe_code)]

mod call;
mod capabilities;
mod children;
mod context;
mod failure;
mod fan_out;
mod files;
mod history;
mod http;
mod jobs;
mod json;
mod messages;
mod pipeline;
mod processes;
mod refusal;
pub mod registry;
pub mod results;
mod schema;
mod session;
mod sockets;
mod verb;
mod wait;

pub use crate::call::{Call, Progress, Steps};
pub use crate::capabilities::Authority;
pub use crate::children::Children;
pub use crate::context::{ANY_ORIGIN, Context, EventSync, Observation, Services};
pub use crate::failure::Failure;
pub use crate::messages::Mailbox;
pub use crate::pipeline::jq;
pub use crate::refusal::{MAX_REASON_BYTES, Refusal};
pub use crate::verb::{Answer, Prepared};
