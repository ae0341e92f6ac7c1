//! The broker's client of outside MCP servers: it starts them, pins their tools, and makes each call.
//!
//! A server is not trusted. Whatever it sends is limited in size and time, and a model sees only pinned definitions.

#![forbid(unsafe_code)]

pub mod bounds;
mod error;
mod http;
mod messages;
mod pins;
pub mod results;
mod server;
mod session;
mod stdio;
mod tool;

pub use crate::error::ToolError;
pub use crate::pins::{PinFile, Pins};
pub use crate::server::{Server, ServerBackend, Servers};
pub use crate::tool::Tool;
