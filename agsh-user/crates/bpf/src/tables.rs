//! The map of tables.
//!
//! The kernel changes it at once, and then has the caller wait for an RCU grace period, until no program can still
//! have an old table. That is longer than all the rest of a run's start, and only a replacement needs it.

use std::os::fd::AsFd as _;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use agsh_base::error::{Context as _, Error, Result};
use agsh_common::table::{Fallback, Table};
use agsh_sys::mapping::fill_array;
use aya::maps::{Array, HashOfMaps, IterableMap as _, Map, MapData};
use zerocopy::{FromBytes as _, IntoBytes as _};

pub(crate) type TableMap = Array<MapData, [u8; size_of::<Table>()]>;
type Outer = HashOfMaps<MapData, u64, TableMap>;

/// The key of a fallback is its run's cgroup id, with a number in the top byte.
const RUN_OF_A_KEY: u64 = u64::MAX >> 8;
/// How often a change is looked for.
const GLANCE: Duration = Duration::from_micros(50);

/// The map's pin. It is opened for each use, so that no wait holds a lock.
pub struct Tables(pub PathBuf);

/// A table that no program can reach yet. `fill` gets it all zeros.
pub(crate) fn create(fill: impl FnOnce(&mut Table) -> Result<()>) -> Result<TableMap> {
    const BPF_F_MMAPABLE: u32 = 1 << 10;
    let map = TableMap::create(1, BPF_F_MMAPABLE).context("cannot create the run's table")?;
    let in_place = |bytes: &mut [u8]| {
        fill(
            Table::mut_from_bytes(bytes)
                .map_err(|error| Error::new(format!("cannot lay out the run's table: {error}")))?,
        )
    };
    fill_array(map.map().fd().as_fd(), size_of::<Table>(), in_place).context("cannot map the run's table")??;
    Ok(map)
}

impl Tables {
    fn open(&self) -> Result<Outer> {
        let map = MapData::from_pin(&self.0).context("cannot open the map TABLES")?;
        Outer::try_from(Map::HashOfMaps(map)).context("cannot open the map TABLES")
    }

    /// Leaves the wait to another thread, and returns once `key` is there, or is gone, as the change should have it.
    fn change(&self, key: u64, table: Option<Arc<TableMap>>) -> Result<()> {
        let (mut changed, watched, is_wanted) = (self.open()?, self.open()?, table.is_some());
        let (tell, result) = mpsc::channel();
        let change = move || {
            tell.send(match table {
                Some(table) => changed.insert(key, &*table, 0),
                None => changed.remove(&key),
            })
        };
        std::thread::Builder::new().spawn(change).context("cannot start a thread")?;
        // On 6.1 a lookup waits too. Going through the keys does not.
        let is_there = || watched.keys().flatten().any(|other| other == key);
        loop {
            match result.recv_timeout(GLANCE) {
                Err(RecvTimeoutError::Timeout) if is_there() == is_wanted => return Ok(()),
                Err(RecvTimeoutError::Timeout) => {}
                result => {
                    return result.context("cannot change the map TABLES")?.context("cannot change the map TABLES");
                }
            }
        }
    }

    /// For a run that has none yet.
    pub fn add(&self, run: u64, table: Arc<TableMap>) -> Result<()> {
        self.change(run, Some(table))
    }

    fn fallback_keys(&self, run: u64) -> Result<Vec<u64>> {
        Ok(self.open()?.keys().flatten().filter(|&key| key != run && key & RUN_OF_A_KEY == run).collect())
    }

    /// Puts `table` in force in one step, and with it each of `later` from its time on.
    pub fn replace(&self, run: u64, table: &mut Table, later: &[(u64, Box<Table>)]) -> Result<()> {
        let copy = |table: &Table| {
            create(|new| {
                table.write_to(new.as_mut_bytes()).map_err(|error| Error::new(format!("cannot copy a table: {error}")))
            })
        };
        let old = self.fallback_keys(run)?;
        let mut free = (1..=u64::from(u8::MAX))
            .map(|number| number << RUN_OF_A_KEY.count_ones() | run)
            .filter(|key| !old.contains(key));
        for (index, (from_nanos, fallback)) in later.iter().enumerate() {
            let (slot, key) = table
                .fallbacks
                .get_mut(index)
                .zip(free.next())
                .ok_or_else(|| Error::new("the run has too many tables"))?;
            self.add(key, copy(fallback)?.into())?;
            *slot = Fallback { from_nanos: *from_nanos, key };
        }
        // This waits until no program has the old table, so none can then be sent to an old fallback.
        self.open()?.insert(run, &copy(table)?, 0).context("cannot install the run's table")?;
        old.into_iter().try_for_each(|key| self.change(key, None))
    }

    /// For a run that has no process left. It may never have got a table.
    pub fn forget(&self, run: u64) -> Result<()> {
        self.fallback_keys(run)?.into_iter().chain([run]).try_for_each(|key| self.change(key, None))
    }

    pub fn runs(&self) -> Result<Vec<u64>> {
        Ok(self.open()?.keys().flatten().map(|key| key & RUN_OF_A_KEY).collect())
    }
}
