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
    /// The ending of a run whose start was aborted before the worker received a command.
    pub const NEVER_STARTED: Self = Self { reason: Reason::Failed, exit_code: None };

    pub fn never_started(self) -> bool {
        self == Self::NEVER_STARTED
    }
}

/// Appends `ending` to a run's ending file, which must be open for appending. The worker and the enforcer may both
/// write one, and readers use the first.
pub fn record_ending(mut file: &File, ending: Ending) {
    // A failure is ignored. The log then gives the reason `unknown`.
    if let Ok(bytes) = serde_json::to_vec(&ending) {
        let _ = file.write_all(&bytes);
    }
}
