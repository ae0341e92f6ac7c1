//! The map `TABLES`, which holds each run's table under the id of its cgroup.
//!
//! The kernel applies a change to this map at once, and then blocks the caller for an RCU grace period, until no
//! program can still be using an old table. That takes longer than all the rest of a run's start, and only a
//! replacement needs the wait.
//!
//! Grants expire in the kernel. A run has one fallback table for each expiry time, and a hook picks the current one by
//! the clock.

use std::os::fd::AsFd as _;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use agsh_base::error::{Context as _, Error, Result};
use agsh_common::marks::CGROUP_ID_MASK;
use agsh_common::table::{Fallback, Table};
use agsh_sys::mapping::fill_array;
use aya::maps::{Array, HashOfMaps, IterableMap as _, Map, MapData};
use zerocopy::{FromBytes as _, IntoBytes as _};

pub(crate) type TableMap = Array<MapData, [u8; size_of::<Table>()]>;
type Outer = HashOfMaps<MapData, u64, TableMap>;

/// A fallback table's key is that of the first table with a number in the top byte, which this masks off. The first
/// table's key is the run's cgroup id, or an approved command's [`agsh_common::marks::command_key`].
const FIRST_KEY_MASK: u64 = u64::MAX >> 8;
/// How often to check whether a change has taken effect.
const POLL_INTERVAL: Duration = Duration::from_micros(50);

/// The path of the map's pin. The map is opened for each use, so that no lock is held during a grace period.
pub struct Tables(pub PathBuf);

/// Creates a table that no program can reach yet. `fill` receives it zeroed.
pub(crate) fn create(fill: impl FnOnce(&mut Table) -> Result<()>) -> Result<TableMap> {
    const BPF_F_MMAPABLE: u32 = 1 << 10;
    let map = TableMap::create(1, BPF_F_MMAPABLE).context("cannot create the run's table")?;
    let in_place = |bytes: &mut [u8]| {
        // zerocopy's errors borrow the bytes, so they cannot be kept as a cause.
        let table = Table::mut_from_bytes(bytes)
            .map_err(|error| Error::new(format!("cannot lay out the run's table: {error}")))?;
        fill(table)
    };
    fill_array(map.map().fd().as_fd(), size_of::<Table>(), in_place).context("cannot map the run's table")??;
    Ok(map)
}

impl Tables {
    fn open(&self) -> Result<Outer> {
        let map = MapData::from_pin(&self.0).context("cannot open the map TABLES")?;
        Outer::try_from(Map::HashOfMaps(map)).context("cannot open the map TABLES")
    }

    /// Inserts `table` under `key`, or removes the key if there is no table. Another thread makes the call and sits out
    /// the grace period, and this one returns as soon as the change is visible.
    fn change(&self, key: u64, table: Option<Arc<TableMap>>) -> Result<()> {
        let mut changed = self.open()?;
        let watched = self.open()?;
        let should_exist = table.is_some();
        let (sender, result) = mpsc::channel();
        let change = move || {
            sender.send(match table {
                Some(table) => changed.insert(key, &*table, 0),
                None => changed.remove(&key),
            })
        };
        std::thread::Builder::new().spawn(change).context("cannot start a thread")?;
        // On Linux 6.1 a lookup also waits for a grace period. Iterating over the keys does not.
        let is_there = || watched.keys().flatten().any(|other| other == key);
        loop {
            match result.recv_timeout(POLL_INTERVAL) {
                Err(RecvTimeoutError::Timeout) if is_there() == should_exist => return Ok(()),
                Err(RecvTimeoutError::Timeout) => {}
                result => {
                    return result.context("cannot change the map TABLES")?.context("cannot change the map TABLES");
                }
            }
        }
    }

    /// Adds a table under a key that has none yet.
    pub(crate) fn add(&self, key: u64, table: Arc<TableMap>) -> Result<()> {
        self.change(key, Some(table))
    }

    /// Returns the keys of all tables of a run.
    fn keys_of(&self, cgroup_id: u64) -> Result<Vec<u64>> {
        Ok(self.open()?.keys().flatten().filter(|&key| key & CGROUP_ID_MASK == cgroup_id).collect())
    }

    /// Replaces the table of `first` atomically. Each entry of `later` is a time and the fallback table that applies
    /// from then on.
    pub fn replace(&self, first: u64, table: &mut Table, later: &[(u64, Box<Table>)]) -> Result<()> {
        let copy = |table: &Table| {
            create(|new| {
                table.write_to(new.as_mut_bytes()).map_err(|error| Error::new(format!("cannot copy a table: {error}")))
            })
        };
        let mut old_keys = self.keys_of(first & CGROUP_ID_MASK)?;
        old_keys.retain(|&key| key != first && key & FIRST_KEY_MASK == first);
        let mut free_keys = (1..=u64::from(u8::MAX))
            .map(|number| number << FIRST_KEY_MASK.count_ones() | first)
            .filter(|key| !old_keys.contains(key));
        for (index, (from_nanos, fallback)) in later.iter().enumerate() {
            let (Some(slot), Some(key)) = (table.fallbacks.get_mut(index), free_keys.next()) else {
                return Err(Error::new("the run has too many tables"));
            };
            self.add(key, copy(fallback)?.into())?;
            *slot = Fallback { from_nanos: *from_nanos, key };
        }
        // This insert waits until no program is using the old table. After that none can look up an old fallback, so
        // those can be removed.
        self.open()?.insert(first, &copy(table)?, 0).context("cannot install the run's table")?;
        old_keys.into_iter().try_for_each(|key| self.change(key, None))
    }

    /// Removes all tables of a run that has no process left. The run may never have had one.
    pub(crate) fn remove_entries(&self, cgroup_id: u64) -> Result<()> {
        self.retain(cgroup_id, &[])
    }

    /// Removes a run's tables, except those of the `first_keys` and their fallbacks.
    pub fn retain(&self, cgroup_id: u64, first_keys: &[u64]) -> Result<()> {
        let mut keys = self.keys_of(cgroup_id)?;
        keys.retain(|key| !first_keys.contains(&(key & FIRST_KEY_MASK)));
        keys.sort_unstable();
        keys.into_iter().try_for_each(|key| self.change(key, None))
    }

    /// Returns the cgroup id of each table, fallbacks included.
    pub(crate) fn cgroup_ids(&self) -> Result<Vec<u64>> {
        Ok(self.open()?.keys().flatten().map(|key| key & CGROUP_ID_MASK).collect())
    }
}
