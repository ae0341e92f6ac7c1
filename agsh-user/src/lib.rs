//! The `agsh` program. Its interfaces are the command line, the manifest, the verbs and gRPC; this
//! library exposes only the entry point.

mod agent;
mod audit;
mod binary;
mod broker;
mod budget;
mod cli;
mod clock;
mod doors;
mod egress;
mod enforcer;
mod error;
mod hangup;
mod home;
mod peer;
mod pem;
mod policy;
mod proto;
mod replace;
mod settings;
mod sse;
mod store;
mod sys;
mod tcp_peer;
mod text;
mod usage;
mod verbs;
mod wire;
mod worker;

pub use cli::main;
