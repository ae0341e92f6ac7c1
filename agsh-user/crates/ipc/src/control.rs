//! What a worker exchanges with the run's caller. A worker outlives upgrades, so these messages may gain variants
//! and optional fields, and must not otherwise change.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::ending::Ending;

#[derive(Serialize, Deserialize)]
pub enum FromCaller {
    /// Comes with the command's three standard descriptors, if there is a command.
    Start(Start),
    /// For the command's process group.
    Signal(i32),
    /// Ends the run.
    Kill,
}

#[derive(Serialize, Deserialize)]
pub struct Start {
    /// Empty for a run that only serves verbs.
    pub argv: Vec<OsString>,
    /// The environment of every program of the run.
    pub env: Vec<(OsString, OsString)>,
    /// Which of the standard descriptors the run's own terminal stands in for.
    pub on_terminal: [bool; 3],
    pub umask: u32,
    pub open_files: u64,
}

#[derive(Serialize, Deserialize)]
pub enum ToCaller {
    /// The first message. Comes with the line for unfinished writes, and then the master of the run's terminal, if it has one.
    Ready,
    Stopped,
    NotStarted(String),
    Ended(Ending),
}
