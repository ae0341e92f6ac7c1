//! The patterns that a manifest's rules are made of. Each can be parsed, matched and printed. Nothing here does I/O.
#![forbid(unsafe_code)]

pub mod address;
pub mod bound;
pub mod command;
pub mod glob;
pub mod names;
pub mod pattern;
pub mod ports;
pub mod target;
