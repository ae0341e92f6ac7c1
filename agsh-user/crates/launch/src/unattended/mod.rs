//! Runs that start while their user is absent, for triggers and chat.
//!
//! The user stores a launch with the enforcer. When the broker asks, the enforcer starts an unattended launcher, which
//! becomes that user and either starts the run or watches the trigger's files.

pub mod launcher;
pub(crate) mod store;
pub mod watch;
