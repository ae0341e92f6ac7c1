//! Starts runs and supervises them until they end: `agsh run`, plans, and the runs of triggers and chat.
//!
//! This code runs as the caller, and has no async runtime.
#![forbid(unsafe_code)]

mod broker_client;
mod choices;
pub mod commands;
mod companion;
pub mod daemon;
mod denial_report;
mod detected;
mod flags;
mod input;
mod label;
mod one_off;
pub mod plan;
mod project_manifest;
pub mod prompt;
mod run;
pub mod seal_helper;
pub mod services;
mod task;
pub mod unattended;
mod user;

pub use crate::broker_client::{BrokerClient, Ended};
pub use crate::companion::Companion;
pub use crate::denial_report::{DenialReport, ReportedDenial};
pub use crate::flags::PolicyFlags;
pub use crate::input::{MAX_PROMPT_BYTES, read_input};
pub use crate::label::parse_label;
pub use crate::plan::file::read_plan;
pub use crate::run::client::Launched;
pub use crate::run::foreground::run_in_foreground;
pub use crate::run::prepare::RunFlags;
pub use crate::run::start::start_run;
pub use crate::run::work::Work;
pub use crate::unattended::store::store_launch;
pub use crate::user::UserDirectories;
