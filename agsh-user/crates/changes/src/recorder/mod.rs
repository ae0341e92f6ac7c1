//! Records one top-level run and its descendants, from a thread of the run's caller.

mod event_loop;
mod session;

pub use crate::recorder::event_loop::serve;
pub use crate::recorder::session::{Baseline, Recorder};
