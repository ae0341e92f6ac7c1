//! Reads the services' settings: `daemon.toml` and the flags of `agshd`.
#![forbid(unsafe_code)]

pub mod file;
pub mod flags;
pub mod listen;
pub mod logging;
