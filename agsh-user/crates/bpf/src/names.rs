//! The maps that say whose gateway an address is, and which addresses each run's names have led to.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::os::fd::{AsFd as _, OwnedFd};

use agsh_base::error::{Context as _, Error, Result};
use agsh_common::names::{Admission, Admissions, Admitted, MAX_ADMITTED, MAX_ADMITTED_ON_A_HOST};
use agsh_common::run::MAX_RUNS;
use agsh_sys::bpf;
use aya::Ebpf;
use aya::maps::{self, Map, MapData};
use zerocopy::transmute;

type Key = [u8; size_of::<Admitted>()];

/// What each run may have admitted once the host's map is three quarters full. There is always room for that.
const MAX_WHEN_CROWDED: usize = MAX_ADMITTED_ON_A_HOST / 4 / MAX_RUNS;

pub struct Names {
    /// The program that is attached to each gateway, and not pinned.
    filter: OwnedFd,
    gateways: maps::HashMap<MapData, u32, u64>,
    admitted: maps::HashMap<MapData, Key, [u8; size_of::<Admissions>()]>,
    /// The keys of `admitted` by run, each with the time at which the last of its admissions ends.
    ends: BTreeMap<u64, HashMap<IpAddr, u64>>,
}

fn key(run: u64, address: IpAddr) -> Key {
    transmute!(Admitted { run, address: address.into() })
}

fn end(admissions: &Admissions) -> u64 {
    admissions.iter().map(|admission| admission.until_nanos).max().unwrap_or(0)
}

impl Names {
    pub fn open(gateways: MapData, admitted: MapData, programs: &Ebpf) -> Result<Self> {
        let filter = programs.program("gateway_filter").and_then(|program| program.fd().ok());
        let filter = filter.ok_or_else(|| Error::new("the gateway's filter is missing"))?;
        let mut names = Self {
            filter: filter.as_fd().try_clone_to_owned().context("cannot keep the gateway's filter")?,
            gateways: Map::HashMap(gateways).try_into().context("cannot open the map GATEWAYS")?,
            admitted: Map::HashMap(admitted).try_into().context("cannot open the map ADMITTED")?,
            ends: BTreeMap::new(),
        };
        for (key, admissions) in names.admitted.iter().flatten() {
            let Admitted { run, address } = transmute!(key);
            names.ends.entry(run).or_default().insert(address.into(), end(&transmute!(admissions)));
        }
        Ok(names)
    }

    /// Makes `socket` deaf to all but the run for which its port is reserved.
    pub fn guard(&self, socket: &OwnedFd) -> Result<()> {
        bpf::attach_filter(socket.as_fd(), self.filter.as_fd()).context("cannot guard the run's gateway")
    }

    /// From here on only `run` can reach the gateway with this port.
    pub fn reserve_gateway(&mut self, run: u64, port: u16) -> Result<()> {
        self.gateways.insert(u32::from(port), run, 0).context("cannot reserve the run's gateway")
    }

    /// Whether a run that has not been cleared away yet still has this port.
    pub fn is_reserved(&self, port: u16) -> bool {
        self.gateways.get(&port.into(), 0).is_ok()
    }

    pub fn admit(&mut self, run: u64, address: IpAddr, wanted: &[Admission], now_nanos: u64) -> Result<()> {
        self.remove(run, |end| end <= now_nanos);
        let is_crowded =
            |names: &Self| names.ends.values().map(HashMap::len).sum::<usize>() > MAX_ADMITTED_ON_A_HOST / 4 * 3;
        for other in if is_crowded(self) { self.ends.keys().copied().collect() } else { Vec::new() } {
            self.remove(other, |end| end <= now_nanos);
        }
        let most = if is_crowded(self) { MAX_WHEN_CROWDED } else { MAX_ADMITTED };
        let ends = self.ends.entry(run).or_default();
        if ends.len() >= most && !ends.contains_key(&address) {
            let first = ends.values().min().copied();
            self.remove(run, |end| Some(end) == first);
        }
        let key = key(run, address);
        let mut admissions = self.admitted.get(&key, 0).map_or_else(|_| Admissions::default(), |held| transmute!(held));
        for wanted in wanted {
            let is_same = |held: &Admission| Admission { until_nanos: wanted.until_nanos, ..*held } == *wanted;
            if let Some(slot) = admissions.iter_mut().min_by_key(|held| (!is_same(held), held.until_nanos)) {
                *slot = *wanted;
            }
        }
        let value: [u8; size_of::<Admissions>()] = transmute!(admissions);
        self.admitted.insert(key, value, 0).context("cannot admit an address")?;
        self.ends.entry(run).or_default().insert(address, end(&admissions));
        Ok(())
    }

    fn remove(&mut self, run: u64, is_over: impl Fn(u64) -> bool) {
        for (address, _) in self.ends.get_mut(&run).into_iter().flat_map(|ends| ends.extract_if(|_, end| is_over(*end)))
        {
            let _ = self.admitted.remove(&key(run, address));
        }
    }

    /// Makes the run look up again the names that it holds by a grant.
    pub fn withdraw_granted(&mut self, run: u64) -> Result<()> {
        for key in self.ends.get(&run).into_iter().flat_map(HashMap::keys).map(|&address| key(run, address)) {
            let held: Admissions = transmute!(self.admitted.get(&key, 0).context("cannot read an admitted address")?);
            let kept = held.map(|admission| if admission.by_grant == 0 { admission } else { Admission::default() });
            let value: [u8; size_of::<Admissions>()] = transmute!(kept);
            self.admitted.insert(key, value, 0).context("cannot withdraw an admitted address")?;
        }
        Ok(())
    }

    pub fn forget(&mut self, run: u64) {
        self.remove(run, |_| true);
        self.ends.remove(&run);
        let own: Vec<_> = self.gateways.iter().flatten().filter(|(_, owner)| *owner == run).collect();
        for (port, _) in own {
            let _ = self.gateways.remove(&port);
        }
    }
}
