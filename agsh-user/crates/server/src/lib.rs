//! The broker's interfaces for people and their tools (the human door): gRPC, the board and chat.
#![forbid(unsafe_code)]

mod chat;
mod confinement;
mod connection;
mod grpc;
mod http;
mod human;
mod program;
mod tcp;

pub use crate::program::main;
