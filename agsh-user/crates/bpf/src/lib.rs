//! Loads the BPF programs, and manages their maps and the cgroups of runs.
//!
//! This crate runs as root, and is the only one that uses aya. [`start()`] is the entry point, and returns the
//! [`Kernel`] through which runs are confined. The maps identify a run by the id of its cgroup.
#![forbid(unsafe_code)]

pub mod attachment;
mod btf;
mod cgroup;
mod hooks;
mod instance;
mod kernel;
mod load;
mod network_maps;
mod object;
mod placement;
mod preemption;
pub mod probe;
mod programs;
mod query;
pub mod self_test;
mod skip_detector;
mod start;
mod switches;
mod table_cache;
mod tables;

pub use crate::cgroup::Cgroup;
pub use crate::instance::freeze_all;
pub use crate::kernel::{EventRing, Kernel};
pub use crate::programs::Programs;
pub use crate::skip_detector::SkipDetector;
pub use crate::start::start;
