//! Applies `[[programs]]` and the approvals for single commands to each program that starts in the run.
//!
//! The worker only matches the command and marks its process. From then on the kernel holds the process and all that
//! it starts to those marks.

mod arguments;
mod gate;
mod rules;
mod watcher;

pub(crate) use crate::programs::rules::{Admission, Programs};
pub(crate) use crate::programs::watcher::ExecWatcher;
