//! An LRU cache of compiled automata. Building one is most of the work of starting a run.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use agsh_base::sync::lock;

use crate::compile::mounts::Mounts;
use crate::compile::table::{Compiled, PackedAutomaton};
use crate::error::Error;
use crate::model::sealed::SealedManifest;

/// The number of entries. Each takes up to 1 MiB, like a table, plus the size of its manifest.
const CAPACITY: usize = 4;

/// An automaton, with the inputs that it was built from.
struct Entry {
    sealed: SealedManifest,
    mounts: Mounts,
    paths: Arc<PackedAutomaton>,
}

#[derive(Default)]
pub struct AutomatonCache(Mutex<VecDeque<Entry>>);

impl AutomatonCache {
    /// Compiles `sealed`, or reuses a cached automaton. Each run has file systems of its own, so the cache key ignores
    /// device numbers.
    pub fn compile<'a>(&self, sealed: &'a SealedManifest, mounts: &'a Mounts) -> Result<Compiled<'a>, Error> {
        let numbered = mounts.renumbered();
        if let Some(paths) = self.lookup(sealed, &numbered) {
            return Ok(Compiled { sealed, mounts, paths });
        }
        let paths = Arc::new(PackedAutomaton::new(sealed, &numbered)?);
        let mut entries = lock(&self.0);
        entries.push_front(Entry { sealed: sealed.clone(), mounts: numbered, paths: Arc::clone(&paths) });
        entries.truncate(CAPACITY);
        Ok(Compiled { sealed, mounts, paths })
    }

    fn lookup(&self, sealed: &SealedManifest, mounts: &Mounts) -> Option<Arc<PackedAutomaton>> {
        let mut entries = lock(&self.0);
        let index = entries.iter().position(|entry| entry.sealed == *sealed && entry.mounts == *mounts)?;
        entries.make_contiguous()[..=index].rotate_right(1);
        Some(Arc::clone(&entries[0].paths))
    }
}
