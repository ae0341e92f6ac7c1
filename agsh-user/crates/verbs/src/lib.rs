//! The verbs: the tools that an agent calls. Most turn typed arguments into a job for the run's worker, and convert its
//! result for the client.
#![forbid(unsafe_code)]

mod advice;
mod answer;
mod authorize;
mod capabilities;
mod changes;
mod child_table;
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
mod observation;
mod origins;
mod pipeline;
mod processes;
mod refusal;
pub mod registry;
mod restrictions;
pub mod results;
mod schema;
mod services;
mod session;
mod session_state;
mod sockets;
mod tools;
mod variables;
mod verb;
mod wait;
mod worker;
mod worker_link;

pub use crate::answer::Answer;
pub use crate::child_table::Children;
pub use crate::context::{Call, ChangeLabel, Context, Prepared, Progress, StepRunner};
pub use crate::failure::Failure;
pub use crate::observation::{ANY_ORIGIN, Observation};
pub use crate::pipeline::jq;
pub use crate::refusal::{MAX_REASON_BYTES, Refusal};
pub use crate::services::{Authority, EventSync, Mailbox, Services};
pub use crate::worker_link::WorkerLink;
