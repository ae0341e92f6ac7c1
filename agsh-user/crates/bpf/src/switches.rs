//! Two maps: `SWITCH_IDS` names the switches of each run, and `SWITCHES` has their state.

use agsh_base::error::{Context as _, Error, Result};
use agsh_common::layers::{MAX_SWITCHES, SwitchIds, SwitchState, switch_id};
use aya::maps::{HashMap, Map, MapData, MapError};
use zerocopy::{FromZeros as _, transmute};

pub struct Switches {
    ids: HashMap<MapData, u64, SwitchIds>,
    states: HashMap<MapData, u64, [u8; size_of::<SwitchState>()]>,
}

impl Switches {
    pub(crate) fn open(ids: MapData, states: MapData) -> Result<Self> {
        Ok(Self {
            ids: Map::HashMap(ids).try_into().context("cannot open the map SWITCH_IDS")?,
            states: Map::HashMap(states).try_into().context("cannot open the map SWITCHES")?,
        })
    }

    /// Gives a run `count` switches. The first are those of its `parent`, whose state it shares.
    pub fn add(&mut self, cgroup_id: u64, parent: Option<u64>, count: usize) -> Result<()> {
        let mut ids = parent.and_then(|parent| self.ids.get(&parent, 0).ok()).unwrap_or_default();
        for (index, id) in ids.iter_mut().enumerate().take(count).filter(|(_, id)| **id == 0) {
            *id = switch_id(cgroup_id, index);
            let state: [u8; size_of::<SwitchState>()] = transmute!(SwitchState::new_zeroed());
            self.states.insert(*id, state, 0).context("cannot set up the run's switches")?;
        }
        self.ids.insert(cgroup_id, ids, 0).context("cannot set up the run's switches")
    }

    /// Returns the state of a switch, if it is the run's own and not an ancestor's.
    pub fn own(&self, cgroup_id: u64, index: usize) -> Option<SwitchState> {
        self.state(switch_id(cgroup_id, index)).ok()
    }

    fn state(&self, id: u64) -> Result<SwitchState, MapError> {
        self.states.get(&id, 0).map(|bytes| transmute!(bytes))
    }

    pub(crate) fn has_any(&self, cgroup_id: u64) -> bool {
        self.ids.get(&cgroup_id, 0).is_ok()
    }

    /// As in the hooks, a switch whose state is missing counts as thrown.
    pub(crate) fn is_any_thrown(&self, cgroup_id: u64) -> bool {
        let ids = self.ids.get(&cgroup_id, 0).unwrap_or_default();
        ids.into_iter().filter(|&id| id != 0).any(|id| !self.state(id).is_ok_and(|state| state.is_thrown == 0))
    }

    /// Throws one of a run's switches, for a cause that the kernel has not seen.
    pub fn throw(&mut self, cgroup_id: u64, index: usize) -> Result<()> {
        const FAILURE: &str = "cannot throw the run's switch";
        let ids = self.ids.get(&cgroup_id, 0).context(FAILURE)?;
        let id = *ids.get(index).ok_or_else(|| Error::new(FAILURE))?;
        let state = self.state(id).context(FAILURE)?;
        if state.is_thrown != 0 {
            return Ok(());
        }
        let thrown: [u8; size_of::<SwitchState>()] = transmute!(SwitchState { is_thrown: 1, is_described: 1, ..state });
        self.states.insert(id, thrown, 0).context(FAILURE)
    }

    pub(crate) fn remove_entries(&mut self, cgroup_id: u64) {
        if self.ids.remove(&cgroup_id).is_ok() {
            for index in 0..MAX_SWITCHES {
                let _ = self.states.remove(&switch_id(cgroup_id, index));
            }
        }
    }
}
