//! Reads this host's policy, and applies it to a sealed manifest: the floor, the ceiling and agsh's own listeners.
//!
//! The root daemon links this crate.
#![forbid(unsafe_code)]

mod ceiling;
pub mod files;
mod listeners;
mod policy;

pub use crate::policy::Host;
