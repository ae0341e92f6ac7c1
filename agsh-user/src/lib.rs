//! The `agsh` program. Its interfaces are the command line, the manifest, the verbs and gRPC; this
//! library exposes only the entry point.

mod audit;
mod broker;
mod cli;
mod doors;
mod hangup;
mod home;
mod policy;
mod proto;
mod text;

pub use cli::main;
