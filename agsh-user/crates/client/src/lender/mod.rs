//! Lends a run the secrets whose values come from its user's side: from a command, such as a vault's. The broker runs as
//! another user and could not get them itself.

mod command;
pub(crate) mod service;
pub(crate) mod store;
