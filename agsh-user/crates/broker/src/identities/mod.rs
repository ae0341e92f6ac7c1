//! Named people and agents, and their tokens. Each belongs to a Unix user, and never holds more than they do.

mod agents;
mod api;

pub(crate) mod logins;
pub(crate) mod service;
mod store;
mod tokens;
