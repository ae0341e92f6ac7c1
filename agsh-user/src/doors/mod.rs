//! The ways in: MCP for agents, gRPC for people and their tools.

pub mod bridge;
pub mod connection;
pub mod grpc;
pub mod mcp;
