//! The audit log: every event in order under a hash chain, and its exporters.
#![forbid(unsafe_code)]

mod chain;
mod counts;
mod disk;
mod error;
pub mod export;
mod filter;
mod follower;
mod index;
mod kinds;
mod log;
mod ocsf;
mod schema;
mod search;
#[cfg(test)]
mod search_tests;
mod signatures;
pub mod sqlite;
pub mod statement;
mod terms;
#[cfg(test)]
mod tests;
mod writer;

pub use crate::counts::{BUCKET_MILLIS, Counts};
pub use crate::error::Error;
pub use crate::export::Exporters;
pub use crate::filter::Filter;
pub use crate::follower::Follower;
pub use crate::log::{Log, Redact, WRITE_RETRY_INTERVAL};
pub use crate::ocsf::Mapper;
pub use crate::signatures::{PublicKey, verify_file};
pub use crate::sqlite::Layout;
pub use crate::writer::{Change, Mark};
