//! Loads the BPF programs, and manages their maps and the cgroups of runs.
//!
//! It runs as root, and is the only crate that uses aya.
#![forbid(unsafe_code)]

pub mod attachment;
mod btf;
mod cgroup;
mod hooks;
pub mod kernel;
mod load;
mod names;
mod preemption;
pub mod probe;
pub mod proof;
mod skips;
mod table_cache;
mod tables;

pub use crate::cgroup::Cgroup;
pub use crate::kernel::{Events, Kernel};
pub use crate::skips::Skips;
