//! Caches the most recent tables, since allocating and clearing one takes the kernel a tenth of a run's start.
//!
//! Consecutive runs mostly have the same manifest, and the kernel gives their private file systems the same device
//! numbers as the previous run's. Their tables are then identical. A table never changes, so any number of runs can
//! share it.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use agsh_base::error::{Error, Result};
use agsh_base::sync::lock;
use agsh_policy::{Compiled, TableInputs};

use crate::tables::{self, TableMap};

const MAX_ENTRIES: usize = 4;
/// How long an unused table stays cached. Each takes over 1 MiB, which idle services should not hold.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

/// Each entry has what a table was compiled from, the table, and when it was last used. The most recent comes first.
#[derive(Default)]
pub(crate) struct TableCache(Mutex<Vec<(TableInputs, Arc<TableMap>, Instant)>>);

impl TableCache {
    pub(crate) fn table_for(&self, compiled: &Compiled) -> Result<Arc<TableMap>> {
        let ingredients = compiled.inputs();
        let cached = lock(&self.0).extract_if(.., |(other, ..)| *other == ingredients).next();
        let table = match cached {
            Some((_, table, _)) => table,
            None => tables::create(|table| compiled.fill(table).map_err(Error::wrap))?.into(),
        };
        let mut entries = lock(&self.0);
        entries.insert(0, (ingredients, Arc::clone(&table), Instant::now()));
        entries.truncate(MAX_ENTRIES);
        Ok(table)
    }

    pub(crate) fn drop_unused(&self) {
        lock(&self.0).retain(|(.., used)| used.elapsed() < IDLE_TIMEOUT);
    }
}
