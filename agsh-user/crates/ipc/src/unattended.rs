//! What is said to and by a deputy: a process outside any cage that has a user's rights, and does what one of
//! their warrants says. It is the caller of a run that nobody is there to start.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::launch::StoredLaunch;
use crate::run::RunId;

/// The labels that the broker may add to a warrant's scope.
pub const TRIGGER_LABEL: &str = "trigger";
pub const DEPTH_LABEL: &str = "trigger_depth";
pub const CHAT_LABEL: &str = "chat";
pub const LABELS: [&str; 3] = [TRIGGER_LABEL, DEPTH_LABEL, CHAT_LABEL];

/// From the enforcer, which then hands the line to the broker.
#[derive(Serialize, Deserialize)]
pub struct LauncherInit {
    pub home: Option<PathBuf>,
    pub warrant: StoredLaunch,
}

/// The broker's one order.
#[derive(Serialize, Deserialize)]
pub enum LauncherCommand {
    /// With `converses`, each further message is more input, and the run ends when the line does.
    Run { labels: BTreeMap<String, String>, input: String, converses: bool },
    /// Until the line closes.
    Watch,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    Started(RunId),
    /// A line of standard output, and of standard error.
    Out(String),
    Err(String),
    /// With the status that `agsh run` would give.
    Ended(u8),
    Watching,
    Changed(Vec<String>),
    Failed(String),
}
