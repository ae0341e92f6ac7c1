//! A manifest as the broker needs it. Runs in a row mostly have the same one, and then share the work and the memory.

use std::sync::{Arc, Mutex};

use agsh_base::error::{Context as _, Result};
use agsh_base::hash::sha256_hex;
use agsh_base::sync::lock;
use agsh_manifest::redacted;
use agsh_policy::{Evaluator, SealedManifest};

pub(crate) struct ManifestInfo {
    pub evaluator: Arc<Evaluator>,
    /// The canonical form as the log has it, and its hash.
    pub redacted: String,
    pub sha256: String,
    /// The hash of the whole canonical form. It would let a hidden value be guessed, so it stays in the broker.
    pub exact_sha256: String,
}

#[derive(Default)]
pub(crate) struct ManifestCache(Mutex<Option<Arc<ManifestInfo>>>);

impl ManifestCache {
    pub(crate) fn describe(&self, sealed: &SealedManifest) -> Result<Arc<ManifestInfo>> {
        let mut latest = lock(&self.0);
        if let Some(same) = latest.as_ref().filter(|latest| latest.evaluator.sealed() == sealed) {
            return Ok(Arc::clone(same));
        }
        let evaluator = Evaluator::new(sealed.clone()).context("cannot read the run's manifest")?.into();
        let (redacted, exact_sha256) = (redacted::canonical(sealed), sha256_hex(sealed.canonical()));
        let described = ManifestInfo { evaluator, sha256: sha256_hex(&redacted), redacted, exact_sha256 };
        Ok(Arc::clone(latest.insert(described.into())))
    }
}
