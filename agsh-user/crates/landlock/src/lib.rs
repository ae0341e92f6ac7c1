//! Translates a manifest into Landlock rules, and reports which of the manifest's rules Landlock cannot enforce.
#![forbid(unsafe_code)]

pub mod abi;
pub mod covers;
pub mod gaps;
pub mod holds;
pub mod paths;
pub mod ports;
