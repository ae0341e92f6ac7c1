//! The messages between agsh's processes, and how one process starts another.
//!
//! Root parses these messages, so this crate has no async runtime and no JSON Schema.
#![forbid(unsafe_code)]

pub mod account;
pub mod batch;
pub mod capacity;
pub mod changes;
pub mod check;
pub mod control;
pub mod ending;
pub mod helper;
pub mod host_checks;
pub mod installation;
pub mod kernel;
pub mod launch;
pub mod limit;
pub mod privileges;
pub mod refusal;
pub mod rules;
pub mod run;
pub mod seal_request;
pub mod settings;
pub mod setup;
pub mod signing;
pub mod unattended;
