//! Keeps the tables that were made last, since the kernel takes a tenth of a start to allocate and clear one.
//!
//! Runs in a row mostly have the same manifest, and the kernel gives their private file systems the numbers that the
//! last run's had. Their tables are then the same to the byte. A table never changes, so any number of runs can share it.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use agsh_base::error::{Error, Result};
use agsh_base::sync::lock;
use agsh_policy::{Compiled, Ingredients};

use crate::tables::{self, TableMap};

const KEPT: usize = 4;
/// Each takes over 1 MiB, which idle services should not hold.
const KEPT_FOR: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct TableCache(Mutex<Vec<(Ingredients, Arc<TableMap>, Instant)>>);

impl TableCache {
    pub(crate) fn table_for(&self, compiled: &Compiled) -> Result<Arc<TableMap>> {
        let ingredients = compiled.ingredients();
        let known = lock(&self.0).extract_if(.., |(other, ..)| *other == ingredients).next();
        let table = match known {
            Some((_, table, _)) => table,
            None => tables::create(|table| compiled.fill(table).map_err(Error::wrap))?.into(),
        };
        let mut all = lock(&self.0);
        all.insert(0, (ingredients, Arc::clone(&table), Instant::now()));
        all.truncate(KEPT);
        Ok(table)
    }

    pub(crate) fn drop_unused(&self) {
        lock(&self.0).retain(|(.., used)| used.elapsed() < KEPT_FOR);
    }
}
