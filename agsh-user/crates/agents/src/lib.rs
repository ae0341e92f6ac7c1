//! Prepares a run for a third-party agent, as the `[agent]` table of a role describes it. No code here knows any one
//! agent.
//!
//! This runs as the user, outside the sandbox. It reads the agent's real settings and logins, and gives the run a
//! directory of its own with a copy of the settings in which placeholders stand for the logins.
#![forbid(unsafe_code)]

mod agent;
mod document;
mod login;
mod lookup;
mod settings;
mod table;

pub use crate::agent::Agent;
pub use crate::login::{Login, LoginLock};
