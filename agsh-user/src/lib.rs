//! The `agsh` program. Its interfaces are the command line, the manifest, the verbs and gRPC; this
//! library exposes only the entry point.

mod audit;
mod cli;
mod doors;
mod home;
mod policy;
mod text;

pub use cli::main;
