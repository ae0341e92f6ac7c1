//! How a run ended, and the file in which the worker and the enforcer record that.

use std::fs::File;
use std::io::Write as _;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Exited,
    Killed,
    ClientGone,
    WallTime,
    Failed,
    Unknown,
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Exited => "exited",
            Self::Killed => "killed",
            Self::ClientGone => "client_gone",
            Self::WallTime => "wall_time",
            Self::Failed => "failed",
            Self::Unknown => "unknown",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ending {
    pub reason: Reason,
    pub exit_code: Option<i32>,
}

impl Ending {
    /// The start was broken off before the worker had a command.
    pub const NEVER_BEGUN: Self = Self { reason: Reason::Failed, exit_code: None };

    pub fn has_never_begun(self) -> bool {
        self == Self::NEVER_BEGUN
    }
}

/// `file` is open for appending. Both the worker and the enforcer may write, and the first one counts.
pub fn record_ending(mut file: &File, ending: Ending) {
    // Without it the log says `unknown`.
    let _ = serde_json::to_vec(&ending).map(|bytes| file.write_all(&bytes));
}
