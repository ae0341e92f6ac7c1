//! Works with the events of whole runs: compares two, replays one against a manifest, and learns a manifest.
#![forbid(unsafe_code)]

pub mod attempts;
mod calls;
pub mod canonical;
pub mod diff;
mod effects;
pub mod history;
pub mod impact;
mod layers;
pub mod learn;
pub mod replay;
mod temp_names;
mod trace;

pub use crate::attempts::Verdict;
pub use crate::calls::ID_FIELDS;
pub use crate::diff::{Diff, Difference};
pub use crate::history::{PORTABLE_HASH_FIELD, RunHistory, TooLong};
pub use crate::learn::Learned;
pub use crate::trace::Trace;
