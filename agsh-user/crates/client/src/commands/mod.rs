//! The flags and entry points of the commands that `agsh-launch` does not implement.

pub(crate) mod agent;
pub(crate) mod attest;
pub mod audit;
pub(crate) mod board;
pub(crate) mod changes;
pub(crate) mod chat;
pub(crate) mod compare;
pub(crate) mod daemon;
pub(crate) mod denials;
pub(crate) mod identity;
pub(crate) mod inbox;
pub(crate) mod internal;
pub(crate) mod kill;
pub(crate) mod manual;
pub(crate) mod mcp;
pub(crate) mod pause;
pub(crate) mod ps;
pub(crate) mod requests;
pub(crate) mod secret;
pub(crate) mod tools;
pub(crate) mod trigger;
pub(crate) mod undo;
pub mod verify;
