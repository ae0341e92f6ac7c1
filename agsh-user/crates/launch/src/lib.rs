//! Starts runs and stays with them: `agsh run`, plans, and the runs of triggers and chat.
//!
//! It runs as the caller, and has no async runtime.
#![forbid(unsafe_code)]

mod broker_client;
mod choices;
pub mod commands;
mod flags;
pub mod input;
pub mod plan;
pub mod run;
pub mod seal_helper;
pub mod services;
mod task;
pub mod unattended;

pub use crate::broker_client::BrokerClient;
pub use crate::flags::PolicyFlags;
pub use crate::input::MAX_PROMPT_BYTES;
pub use crate::plan::Plan;
pub use crate::run::client::Launched;
pub use crate::run::prepare::RunFlags;
pub use crate::run::work::Work;
pub use crate::unattended::LaunchSpec;
