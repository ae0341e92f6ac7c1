//! What the enforcer sends to the helper that seals a child's manifest.

use std::path::PathBuf;

use agsh_policy::{Grant, SealedManifest};
use serde::{Deserialize, Serialize};

use crate::launch::Spawn;
use crate::run::Tier;

#[derive(Serialize, Deserialize)]
pub struct SealRequest {
    /// The home directory of the run's user.
    pub user_home: PathBuf,
    /// The services' `AGSH_HOME`, if it is set.
    pub home: Option<PathBuf>,
    pub parent: SealedManifest,
    pub tier: Tier,
    /// The parent's grants that are in force.
    pub grants: Vec<Grant>,
    pub spawn: Spawn,
}
