//! Resolves a user's manifest, roles and workspace into a sealed manifest.
//!
//! This crate follows the user's symbolic links and reads the user's repositories, so it runs as that user. The root
//! daemon never links it.
#![forbid(unsafe_code)]

pub mod agent;
pub mod child;
mod files;
pub mod guards;
pub mod query;
pub mod redacted;
pub mod seal;
pub mod servers;
#[cfg(test)]
mod tests;

pub use crate::files::{CACHE_VARIABLE, Files, Request};
pub use crate::guards::redact;
pub use crate::query::AccessQuery;
