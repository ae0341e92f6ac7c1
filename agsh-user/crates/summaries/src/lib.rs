//! Sums up floods of changes in the directories that a run has made, such as an install's or a build's.
//!
//! A change to anything that was there before always keeps an event of its own. So when in doubt, this crate forgets
//! that a directory is new. Its state is only in memory, for the same reason.
#![forbid(unsafe_code)]

mod allowance;
mod burst;
mod directories;
mod summarizer;
#[cfg(test)]
mod tests;

pub use crate::burst::{Burst, Bursts};
pub use crate::summarizer::{FileChange, Summarizer};
