//! Translates a manifest into Landlock's rules, and says which of its rules Landlock cannot enforce.
#![forbid(unsafe_code)]

pub mod abi;
pub mod covers;
pub mod gaps;
pub mod holds;
pub mod paths;
pub mod ports;
