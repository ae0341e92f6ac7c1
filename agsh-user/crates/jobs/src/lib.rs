//! The jobs that the broker gives a worker, and their results.
//!
//! These types derive JSON schemas. They are separate from `agsh-ipc` so that the root daemon does not link `schemars`.
#![forbid(unsafe_code)]

pub mod binary;
pub mod changes;
pub mod commands;
pub mod details;
#[cfg(test)]
mod fuzz;
pub mod job;
pub mod unfinished;
