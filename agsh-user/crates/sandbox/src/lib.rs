//! Builds a run's sandbox from the inside, in the process that then becomes its worker.
//!
//! The process starts as the enforcer's user, normally root, makes the run's mounts, and becomes the run's user.
//! [`zygote`] creates it, and [`enter`] has the steps in order.
#![forbid(unsafe_code)]

pub mod enter;
mod git_filter;
mod handles;
mod landlock;
mod landlock_mounts;
mod mounts;
mod parent;
mod programs;
mod seccomp;
mod stand_ins;
pub mod zygote;

pub use crate::git_filter::{CHECKOUT_FD, TAR_CREATE_FLAGS};
pub use crate::handles::{Covered, Gateway, LandlockHandles, WorkerHandles};
pub use crate::seccomp::Filters;
