//! The `agsh` program. Its interfaces are the command line, the manifest, the verbs and gRPC; this
//! library exposes only the entry point.

mod agent;
mod audit;
mod broker;
mod budget;
mod cli;
mod credentials;
mod doors;
mod egress;
mod enforcer;
mod error;
mod formats;
#[cfg(test)]
mod fuzz;
mod git;
mod hash;
mod home;
#[cfg(test)]
mod layers;
mod os;
mod policy;
mod proto;
mod settings;
mod store;
mod sys;
mod text;
mod verbs;
mod wire;
mod worker;

pub use cli::main;
