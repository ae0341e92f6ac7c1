//! Caches what the broker derives from a manifest. Consecutive runs mostly have the same manifest, and then share the
//! work and the memory.

use std::sync::{Arc, Mutex};

use agsh_base::error::{Context as _, Result};
use agsh_base::hash::sha256_hex;
use agsh_base::sync::lock;
use agsh_manifest::redacted;
use agsh_policy::{Evaluator, SealedManifest};

pub(crate) struct ManifestInfo {
    pub evaluator: Arc<Evaluator>,
    /// The redacted canonical form that the log stores. `sha256` is its hash.
    pub redacted: String,
    pub sha256: String,
    /// The hash of the unredacted canonical form. It never leaves the broker, since it could be used to guess a hidden
    /// value.
    pub exact_sha256: String,
}

/// Holds the [`ManifestInfo`] of the latest run.
#[derive(Default)]
pub(crate) struct ManifestCache(Mutex<Option<Arc<ManifestInfo>>>);

impl ManifestCache {
    pub(crate) fn describe(&self, sealed: &SealedManifest) -> Result<Arc<ManifestInfo>> {
        let mut latest = lock(&self.0);
        if let Some(same) =
            latest.as_ref().filter(|latest| latest.evaluator.observed().unwrap_or(&latest.evaluator).sealed() == sealed)
        {
            return Ok(Arc::clone(same));
        }
        let evaluator = Evaluator::in_force(sealed.clone()).context("cannot read the run's manifest")?.into();
        let redacted = redacted::canonical(sealed);
        let exact_sha256 = sha256_hex(sealed.canonical());
        let described = ManifestInfo { evaluator, sha256: sha256_hex(&redacted), redacted, exact_sha256 };
        Ok(Arc::clone(latest.insert(described.into())))
    }
}
