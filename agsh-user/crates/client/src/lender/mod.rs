//! Lends a run the secrets whose values come from its user's side: from a command, such as a vault's, or from an
//! agent's login. The broker runs as another user and could not get them itself.

mod command;
mod login;
pub(crate) mod service;
pub(crate) mod store;
