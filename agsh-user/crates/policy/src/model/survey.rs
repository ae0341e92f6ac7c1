//! What the start of a run learned about its files, for those that build the sandbox.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::model::repository::Repository;

/// Each is a mount. A secret file beyond them is denied.
pub const MAX_STAND_INS: usize = 256;
pub const MAX_STAND_IN_BYTES: usize = 512 << 10;
/// In the Landlock tier each is a mount.
pub const MAX_RESTRICTED: usize = 2000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Survey {
    /// The topmost existing paths, in the workspace and its repositories, that a rule takes some right from.
    pub restricted: Vec<PathBuf>,
    pub stand_ins: Vec<StandIn>,
    /// Those in the workspace, after the one that it is in.
    pub repositories: Vec<Repository>,
    /// For the first of those, the lines that keep git from looking at what the run can neither add nor remove.
    pub ignored: String,
    /// The names of the first one's remotes that no run added.
    pub remotes: Vec<String>,
}

/// What the run sees in place of a file that holds a secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StandIn {
    pub path: PathBuf,
    #[serde(with = "serde_bytes")]
    pub content: Vec<u8>,
}
