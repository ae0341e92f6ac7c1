//! Utilities that all of agsh shares: errors, escaping of untrusted text, hashes and the locations of agsh's files.
#![forbid(unsafe_code)]

pub mod atomic_file;
pub mod binary;
pub mod error;
pub mod exit_code;
pub mod fairness;
pub mod hash;
pub mod home;
pub mod output;
pub mod sync;
pub mod text;
