//! A manifest as the broker needs it. Runs in a row mostly have the same one, and then share the work and the memory.

use std::sync::{Arc, Mutex};

use crate::error::{Doing as _, Result, lock};
use crate::hash::sha256_hex;
use crate::policy::{Judge, Sealed};

pub struct Described {
    pub judge: Arc<Judge>,
    /// The canonical form as the log has it, and its hash.
    pub redacted: String,
    pub sha256: String,
    /// The hash of the whole canonical form. It would let a hidden value be guessed, so it stays in the broker.
    pub exact_sha256: String,
}

#[derive(Default)]
pub struct Latest(Mutex<Option<Arc<Described>>>);

impl Latest {
    pub fn describe(&self, sealed: &Sealed) -> Result<Arc<Described>> {
        let mut latest = lock(&self.0);
        if let Some(same) = latest.as_ref().filter(|latest| latest.judge.sealed() == sealed) {
            return Ok(Arc::clone(same));
        }
        let judge = Judge::new(sealed.clone()).doing("read the run's manifest")?.into();
        let (redacted, exact_sha256) = (sealed.redacted(), sha256_hex(sealed.canonical()));
        let described = Described { judge, sha256: sha256_hex(&redacted), redacted, exact_sha256 };
        Ok(Arc::clone(latest.insert(described.into())))
    }
}
