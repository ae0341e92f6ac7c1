//! Runs' requests for more rights. The log records what was requested and decided, and the enforcer what is in force.

mod api;
mod ask;

pub(crate) mod authority;
mod commands;
mod decide;
pub(crate) mod denials;
mod evaluators;
pub(crate) mod history;
mod hold;
mod reconcile;
pub(crate) mod run_state;
pub(crate) mod service;
mod terminal;
mod tickets;
