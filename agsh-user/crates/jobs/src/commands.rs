//! What a worker and the broker exchange about the commands that wait for a person, or that a person has approved.

use serde::{Deserialize, Serialize};

use crate::details::SocketHolder;

/// A command that a rule of `[[programs]]` keeps from starting.
#[derive(Serialize, Deserialize)]
pub struct HeldCommand {
    /// Counts the run's held commands from 1.
    pub id: u64,
    pub argv: Vec<String>,
    /// The index of the rule.
    pub rule: usize,
    /// The process that tries to start it, if that is not the worker and can be found.
    pub process: Option<SocketHolder>,
    /// If the worker tries to start it, its thread.
    pub thread: Option<u32>,
}

/// The reply to [`crate::job::Job::WatchCommands`]. With [`HeldCommand::process`], it carries the pidfds that
/// [`crate::job::Job::FindSocket`] would.
#[derive(Serialize, Deserialize)]
pub struct CommandNews {
    /// The serial numbers of the tickets whose commands have ended.
    pub ended: Vec<u32>,
    pub held: Option<HeldCommand>,
}

/// A person's approval of one command.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    pub serial: u32,
    pub argv: Vec<String>,
    /// On `CLOCK_BOOTTIME`.
    pub until_nanos: u64,
    /// Whether the command may start any number of times. Such a ticket carries no rights.
    pub is_reusable: bool,
}
