//! Records what a run changes in its workspace, says which call did it, and undoes it.
//!
//! This crate runs as the user, outside the sandbox, on files that a run may be changing at the same moment. So it
//! never follows a symbolic link there, and never writes into a file that exists.
#![forbid(unsafe_code)]

mod capture;
pub mod evidence;
mod git_index;
pub mod history;
pub mod journal;
mod no_follow;
mod objects;
mod parallel;
pub mod patch;
mod prune;
pub mod recorder;
pub mod report;
mod scan;
pub mod scope;
pub mod settings;
pub mod state;
pub mod store;
#[cfg(test)]
mod tests;
pub mod tracker;
mod tree;
pub mod undo;
mod verbs;
mod watch;
