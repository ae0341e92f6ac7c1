//! The ways in: MCP for agents, gRPC and the board for people and their tools.

pub mod bridge;
pub mod connection;
pub mod grpc;
mod http;
pub mod human;
pub mod mcp;
mod tcp;
pub mod tls;
