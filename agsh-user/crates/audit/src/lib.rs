//! The audit log: every event in order under a hash chain, and its exporters.
#![forbid(unsafe_code)]

mod chain;
mod counts;
mod disk;
mod error;
pub mod export;
mod follower;
mod kinds;
mod log;
mod ocsf;
mod schema;
pub mod sqlite;
#[cfg(test)]
mod tests;
mod writer;

pub use crate::counts::{BUCKET_MILLIS, Counts};
pub use crate::error::Error;
pub use crate::export::Exporters;
pub use crate::follower::Follower;
pub use crate::log::{Filter, Log, Redact, WRITE_RETRY_INTERVAL};
pub use crate::ocsf::Mapper;
pub use crate::sqlite::Layout;
pub use crate::writer::{Change, Mark};
