//! The map `PROGRAMS`, which names the programs that are logged or refused outside a run.

use std::collections::BTreeMap;

use agsh_base::error::{Context as _, Result};
use agsh_base::home::Home;
use agsh_common::outside::{Outside, ProgramName};
use aya::maps::{HashMap, Map, MapData};

use crate::load::Pins;

/// The key whose presence says that there are others. It saves the hook from reading names on a host that has none.
const ANY: ProgramName = [0; size_of::<ProgramName>()];

pub struct Programs(HashMap<MapData, ProgramName, u8>);

impl Programs {
    /// Opens the map, if these services or earlier ones have loaded the programs.
    pub fn pinned(home: &Home) -> Option<Self> {
        Self::among(&Pins::of(home))
    }

    pub(crate) fn among(pins: &Pins) -> Option<Self> {
        Some(Self(Map::HashMap(MapData::from_pin(pins.0.join("PROGRAMS")).ok()?).try_into().ok()?))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.get(&ANY, 0).is_err()
    }

    /// Makes `programs` the content of the map. A name that stays is never missing in between.
    pub fn replace(&mut self, programs: &BTreeMap<String, Outside>) -> Result<()> {
        let mut wanted = BTreeMap::new();
        for (name, &outside) in programs {
            let mut key = ANY;
            key.iter_mut().zip(name.bytes()).for_each(|(slot, byte)| *slot = byte);
            wanted.extend([(key, outside as u8), (ANY, 0)]);
        }
        let old: Vec<_> = self.0.keys().flatten().filter(|key| !wanted.contains_key(key)).collect();
        for key in old {
            self.0.remove(&key).context("cannot change the map PROGRAMS")?;
        }
        wanted
            .into_iter()
            .try_for_each(|(key, value)| self.0.insert(key, value, 0).context("cannot change the map PROGRAMS"))
    }
}
