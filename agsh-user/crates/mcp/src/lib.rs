//! The MCP server of `agsh mcp`, which forwards tool calls to the broker.
//!
//! It supports both kinds of client: those that open a session with `initialize`, and those that use the sessionless
//! protocol version 2026-07-28.
#![forbid(unsafe_code)]

mod adapter;
mod body;
pub mod bridge;
mod envelope;
pub mod hangup;
pub mod http;
mod input;
mod limiter;
mod lines;
mod output;
pub mod server;
#[cfg(test)]
mod tests;
mod transport;
mod verbs;

pub use crate::bridge::Bridge;
pub use crate::verbs::{Client, Verbs};
