//! The messages to and from an unattended launcher. That is a process outside any sandbox, which has a user's rights
//! and carries out one of that user's stored launches. It acts as the caller of a run that a trigger or a chat starts.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::launch::StoredLaunch;
use crate::run::RunId;

/// The labels that the broker may add to a stored launch's scope. A run cannot set them for its children.
pub const TRIGGER_LABEL: &str = "trigger";
pub const DEPTH_LABEL: &str = "trigger_depth";
pub const CHAT_LABEL: &str = "chat";
pub const LABELS: [&str; 3] = [TRIGGER_LABEL, DEPTH_LABEL, CHAT_LABEL];

/// The launcher's first message. The enforcer sends it, and then passes the socket to the broker.
#[derive(Serialize, Deserialize)]
pub struct LauncherInit {
    /// The services' `AGSH_HOME`, if it is set.
    pub home: Option<PathBuf>,
    pub stored: StoredLaunch,
}

/// The single command that the broker gives a launcher.
#[derive(Serialize, Deserialize)]
pub enum LauncherCommand {
    /// Starts the run. With `is_interactive`, each further message is more input for it, and the run ends when the
    /// socket closes.
    Run { labels: BTreeMap<String, String>, input: String, is_interactive: bool },
    /// Watches a trigger's files, and reports changes until the socket closes.
    Watch,
}

/// A message from the launcher to the broker.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    Started(RunId),
    /// A line of the run's standard output.
    Stdout(String),
    /// A line of the run's standard error.
    Stderr(String),
    /// The run has ended, with the exit status that `agsh run` would give.
    Ended(u8),
    /// The watches are in place.
    Watching,
    /// These watched paths have changed.
    Changed(Vec<String>),
    Failed(String),
}
