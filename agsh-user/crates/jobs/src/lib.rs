//! The jobs that the broker gives a worker, and their results.
//!
//! They derive JSON schemas, so they are apart from `agsh-ipc`, which root links.
#![forbid(unsafe_code)]

pub mod binary;
pub mod details;
#[cfg(test)]
mod fuzz;
pub mod job;
pub mod unfinished;
