//! Translates a manifest into Landlock rules, and reports which of the manifest's rules Landlock cannot enforce.
#![forbid(unsafe_code)]

pub mod abi;
pub mod checks;
pub mod gaps;
pub mod mounts;
pub mod paths;
pub mod ports;
pub mod predict;
