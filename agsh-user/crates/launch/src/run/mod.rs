//! Prepares a run, has the enforcer start it, and acts as its caller until it ends.

pub(crate) mod client;
pub(crate) mod environment;
pub(crate) mod foreground;
mod history;
pub(crate) mod passed_over;
pub(crate) mod prepare;
mod proxy;
mod recording;
pub(crate) mod retry;
pub(crate) mod sealed_launch;
pub(crate) mod start;
mod streams;
mod terminal;
pub(crate) mod verdict;
pub(crate) mod work;
