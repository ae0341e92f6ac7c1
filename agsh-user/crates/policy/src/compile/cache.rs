//! Keeps the latest automata, since making one is most of the work of starting a run.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use agsh_base::sync::lock;

use crate::compile::mounts::Mounts;
use crate::compile::table::{Compiled, Paths};
use crate::error::Error;
use crate::model::sealed::SealedManifest;

/// Each takes up to a table's 1 MiB, and its manifest.
const KEPT: usize = 4;

/// An automaton, with everything that it was made from.
struct Known {
    sealed: SealedManifest,
    mounts: Mounts,
    paths: Arc<Paths>,
}

#[derive(Default)]
pub struct AutomatonCache(Mutex<VecDeque<Known>>);

impl AutomatonCache {
    /// What [`super::compile()`] gives. Each run has file systems of its own, so their numbers are not compared.
    pub fn compile<'a>(&self, sealed: &'a SealedManifest, mounts: &'a Mounts) -> Result<Compiled<'a>, Error> {
        let numbered = mounts.renumbered();
        if let Some(paths) = self.recall(sealed, &numbered) {
            return Ok(Compiled { sealed, mounts, paths });
        }
        let paths = Arc::new(Paths::new(sealed, &numbered)?);
        let mut all = lock(&self.0);
        all.push_front(Known { sealed: sealed.clone(), mounts: numbered, paths: Arc::clone(&paths) });
        all.truncate(KEPT);
        Ok(Compiled { sealed, mounts, paths })
    }

    fn recall(&self, sealed: &SealedManifest, mounts: &Mounts) -> Option<Arc<Paths>> {
        let mut all = lock(&self.0);
        let place = all.iter().position(|known| known.sealed == *sealed && known.mounts == *mounts)?;
        all.make_contiguous()[..=place].rotate_right(1);
        Some(Arc::clone(&all[0].paths))
    }
}
