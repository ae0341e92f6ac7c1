//! Resolves a user's manifest, roles and workspace into a sealed manifest.
//!
//! This follows the user's links and reads the user's repositories, so it runs as that user and root never links it.
#![forbid(unsafe_code)]

pub mod agent;
pub mod child;
pub mod guards;
pub mod query;
pub mod redacted;
pub mod seal;
#[cfg(test)]
mod tests;

pub use crate::guards::redact;
pub use crate::query::AccessQuery;
