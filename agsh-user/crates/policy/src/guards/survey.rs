//! What the start of a run learned about its files, for those that build the sandbox.

use std::path::{Path, PathBuf};

use agsh_common::rights::Rights;
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::evaluator::{hits, missing};
use crate::pattern::Subject;
use crate::repository::Repository;
use crate::sealed::SealedManifest;
use crate::validate::check_path;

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

impl Survey {
    pub(crate) fn check(&self) -> Result<(), Error> {
        let bytes: usize = self.stand_ins.iter().map(|stand_in| stand_in.content.len()).sum();
        if self.stand_ins.len() > 2 * MAX_STAND_INS
            || bytes > 2 * MAX_STAND_IN_BYTES
            || self.restricted.len() > 4 * MAX_RESTRICTED
        {
            return Err(Error::Invalid("the run has too many guarded files; start it in a smaller workspace".into()));
        }
        self.stand_ins.iter().try_for_each(|stand_in| check_path("a secret file", &stand_in.path))
    }

    /// A child has its parent's denies, and so needs what holds them. It sees no copy of a file that its parent cannot.
    pub fn inherit(&mut self, parent: &SealedManifest) {
        let is_readable = |path: &Path| missing(&hits(parent, &Subject::path(path)), Rights::READ) == Rights::NONE;
        self.stand_ins.retain(|stand_in| is_readable(&stand_in.path));
        self.stand_ins.extend(parent.survey.stand_ins.iter().cloned());
        self.restricted.extend(parent.survey.restricted.iter().cloned());
        self.restricted.sort();
        self.restricted.dedup();
    }
}
