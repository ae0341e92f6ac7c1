//! What sealing found out about a run's files, for the code that builds the sandbox.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::model::repository::Repository;

/// The most stand-ins for one run, since each needs a mount. Any further secret file is simply denied.
pub const MAX_STAND_INS: usize = 256;
pub const MAX_STAND_IN_BYTES: usize = 512 << 10;
/// The most restricted paths for one run. In the Landlock tier each needs a mount.
pub const MAX_RESTRICTED: usize = 2000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Survey {
    /// The topmost existing paths, in the workspace and its repositories, from which a rule removes some right.
    pub restricted: Vec<PathBuf>,
    pub stand_ins: Vec<StandIn>,
    /// The repository that contains the workspace, followed by the repositories inside the workspace.
    pub repositories: Vec<Repository>,
    /// Ignore patterns for the first repository, which keep git from looking at files that the run can neither add nor
    /// remove.
    pub ignored: String,
    /// The names of the first repository's remotes, except those that a run added.
    pub remotes: Vec<String>,
    /// The configuration directory of the run's user, which also has the roles for the run's children.
    #[serde(default)]
    pub user_config: Option<PathBuf>,
}

/// What the run sees in place of a file that holds a secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StandIn {
    pub path: PathBuf,
    #[serde(with = "serde_bytes")]
    pub content: Vec<u8>,
}
