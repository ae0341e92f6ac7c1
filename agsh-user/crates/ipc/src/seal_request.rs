//! What the enforcer sends to the helper that seals a child's manifest.

use std::path::PathBuf;

use agsh_policy::{Grant, SealedManifest};
use serde::{Deserialize, Serialize};

use crate::launch::Spawn;
use crate::run::Tier;

#[derive(Serialize, Deserialize)]
pub struct SealRequest {
    pub user_home: PathBuf,
    pub home: Option<PathBuf>,
    pub parent: SealedManifest,
    pub tier: Tier,
    pub grants: Vec<Grant>,
    pub spawn: Spawn,
}
