//! What a worker exchanges with the run's caller. A worker outlives upgrades, so these messages may gain variants
//! and optional fields, and must not otherwise change.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::ending::Ending;

#[derive(Serialize, Deserialize)]
pub enum FromCaller {
    /// Starts the run's work. If there is a command, the message carries its standard input, output and error.
    Start(Start),
    /// Sends this signal to the command's process group.
    Signal(i32),
    /// Ends the run.
    Kill,
}

#[derive(Serialize, Deserialize)]
pub struct Start {
    /// The command and its arguments. It is empty for a run that only serves verbs.
    pub argv: Vec<OsString>,
    /// The environment of every program of the run.
    pub env: Vec<(OsString, OsString)>,
    /// For each of standard input, output and error, whether the run's pty takes its place.
    pub on_terminal: [bool; 3],
    pub umask: u32,
    /// The caller's limit on open files, which the run's programs get.
    pub open_files: u64,
}

#[derive(Serialize, Deserialize)]
pub enum ToCaller {
    /// The worker's first message. It carries the socket on which the worker reports unfinished writes, then the
    /// master of the run's pty if there is one, and last the socket for the recorder of changes.
    Ready,
    /// The command was stopped by a signal.
    Stopped,
    /// The command could not be started, for this reason.
    NotStarted(String),
    Ended(Ending),
}
