//! The `agsh` command line, the commands that call the broker, and the agent loop.
#![forbid(unsafe_code)]

mod agent;
mod attendance;
mod changes;
mod cli;
pub mod commands;
pub mod connection;
mod denial_report;
mod event_filter;
mod fingerprint;
mod footer;
mod grpc_broker;
mod lender;
mod owner;

pub use crate::cli::main;
pub use crate::commands::audit::Tail;
