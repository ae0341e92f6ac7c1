//! Named identities of people and agents, and their tokens. Each belongs to a Unix user, and never has more rights than
//! that user.

mod agents;
mod api;

pub(crate) mod logins;
pub(crate) mod service;
mod tokens;
