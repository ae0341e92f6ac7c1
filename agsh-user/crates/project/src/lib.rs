//! Works out what a project needs on this machine, and keeps what agsh remembers of the project for its user.
//!
//! This runs as the user, outside the sandbox. Nothing that a run can write may decide what is granted here.
#![forbid(unsafe_code)]

pub mod amend;
pub mod caches;
mod installation;
pub mod keys;
pub mod mcp_json;
pub mod mise;
pub mod outside;
pub mod programs;
mod project;
pub mod registries;
mod rules;
pub mod starter;
mod state;
mod tool;
pub mod trust;

pub use crate::project::Project;
pub use crate::rules::{PRIVATE_NETWORKS, Rules};
pub use crate::state::StateDirectory;
