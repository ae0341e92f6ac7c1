//! Two maps: `GATEWAYS` says which run owns each gateway port, and `ADMITTED` has the addresses that each run may reach
//! because a host name of its manifest resolved to them.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::os::fd::{AsFd as _, OwnedFd};

use agsh_base::error::{Context as _, Error, Result};
use agsh_common::marks::CGROUP_ID_MASK;
use agsh_common::names::{Admission, Admissions, Admitted, MAX_ADMITTED, MAX_ADMITTED_ON_A_HOST};
use agsh_common::run::MAX_RUNS;
use agsh_sys::bpf;
use aya::Ebpf;
use aya::maps::{self, Map, MapData};
use zerocopy::transmute;

type Key = [u8; size_of::<Admitted>()];

/// How many addresses each run may have once the host's map is three quarters full. The last quarter has room for that
/// many for every run.
const MAX_WHEN_CROWDED: usize = MAX_ADMITTED_ON_A_HOST / 4 / MAX_RUNS;

pub struct NetworkMaps {
    /// The socket filter that is attached to each gateway. It is not pinned, since the sockets keep it loaded.
    filter: OwnedFd,
    gateways: maps::HashMap<MapData, u32, u64>,
    admitted: maps::HashMap<MapData, Key, [u8; size_of::<Admissions>()]>,
    /// An index of `admitted`: the addresses of each run, each with the time at which its last admission expires.
    expiries: BTreeMap<u64, HashMap<IpAddr, u64>>,
}

fn key(cgroup_id: u64, address: IpAddr) -> Key {
    transmute!(Admitted { run: cgroup_id, address: address.into() })
}

fn last_expiry(admissions: &Admissions) -> u64 {
    admissions.iter().map(|admission| admission.until_nanos).max().unwrap_or(0)
}

impl NetworkMaps {
    pub(crate) fn open(gateways: MapData, admitted: MapData, programs: &Ebpf) -> Result<Self> {
        let filter = programs.program("gateway_filter").and_then(|program| program.fd().ok());
        let filter = filter.ok_or_else(|| Error::new("the gateway's filter is missing"))?;
        let mut opened = Self {
            filter: filter.as_fd().try_clone_to_owned().context("cannot keep the gateway's filter")?,
            gateways: Map::HashMap(gateways).try_into().context("cannot open the map GATEWAYS")?,
            admitted: Map::HashMap(admitted).try_into().context("cannot open the map ADMITTED")?,
            expiries: BTreeMap::new(),
        };
        for (key, admissions) in opened.admitted.iter().flatten() {
            let Admitted { run: cgroup_id, address } = transmute!(key);
            opened.expiries.entry(cgroup_id).or_default().insert(address.into(), last_expiry(&transmute!(admissions)));
        }
        Ok(opened)
    }

    /// Attaches the filter that drops every packet for `socket`, except from the run for which its port is reserved.
    pub fn attach_gateway_filter(&self, socket: &OwnedFd) -> Result<()> {
        bpf::attach_filter(socket.as_fd(), self.filter.as_fd()).context("cannot guard the run's gateway")
    }

    /// Reserves the gateway with this port, so that only the given run can reach it.
    pub fn reserve_gateway(&mut self, cgroup_id: u64, port: u16) -> Result<()> {
        self.gateways.insert(u32::from(port), cgroup_id, 0).context("cannot reserve the run's gateway")
    }

    /// Whether the port is reserved, which it stays until its run has been cleaned up.
    pub fn is_reserved(&self, port: u16) -> bool {
        self.gateways.get(&port.into(), 0).is_ok()
    }

    /// Lets a run reach `address` on the ports of `wanted`. If the run has too many addresses, those that expire
    /// soonest are evicted.
    pub fn allow_address(
        &mut self,
        cgroup_id: u64,
        address: IpAddr,
        wanted: &[Admission],
        now_nanos: u64,
    ) -> Result<()> {
        self.remove(cgroup_id, |expiry| expiry <= now_nanos);
        if self.is_crowded() {
            let runs: Vec<_> = self.expiries.keys().copied().collect();
            for other in runs {
                self.remove(other, |expiry| expiry <= now_nanos);
            }
        }
        let limit = if self.is_crowded() { MAX_WHEN_CROWDED } else { MAX_ADMITTED };
        let expiries = self.expiries.entry(cgroup_id).or_default();
        if expiries.len() >= limit && !expiries.contains_key(&address) {
            let soonest = expiries.values().min().copied();
            self.remove(cgroup_id, |expiry| Some(expiry) == soonest);
        }
        let key = key(cgroup_id, address);
        let mut admissions = match self.admitted.get(&key, 0) {
            Ok(held) => transmute!(held),
            Err(_) => Admissions::default(),
        };
        // Each admission renews the slot that has the same ports, or else takes the slot that expires soonest.
        for wanted in wanted {
            let is_same = |held: &Admission| Admission { until_nanos: wanted.until_nanos, ..*held } == *wanted;
            if let Some(slot) = admissions.iter_mut().min_by_key(|held| (!is_same(held), held.until_nanos)) {
                *slot = *wanted;
            }
        }
        let value: [u8; size_of::<Admissions>()] = transmute!(admissions);
        self.admitted.insert(key, value, 0).context("cannot admit an address")?;
        self.expiries.entry(cgroup_id).or_default().insert(address, last_expiry(&admissions));
        Ok(())
    }

    fn is_crowded(&self) -> bool {
        self.expiries.values().map(HashMap::len).sum::<usize>() > MAX_ADMITTED_ON_A_HOST / 4 * 3
    }

    /// Removes each address of a run whose expiry time satisfies `should_remove`.
    fn remove(&mut self, cgroup_id: u64, should_remove: impl Fn(u64) -> bool) {
        let Some(expiries) = self.expiries.get_mut(&cgroup_id) else { return };
        for (address, _) in expiries.extract_if(|_, expiry| should_remove(*expiry)) {
            let _ = self.admitted.remove(&key(cgroup_id, address));
        }
    }

    /// Removes every admission that a run has through a grant. The run must resolve those names again, and then gets
    /// only what its remaining grants allow.
    pub fn withdraw_granted(&mut self, cgroup_id: u64) -> Result<()> {
        let Some(expiries) = self.expiries.get(&cgroup_id) else { return Ok(()) };
        for &address in expiries.keys() {
            let key = key(cgroup_id, address);
            let held: Admissions = transmute!(self.admitted.get(&key, 0).context("cannot read an admitted address")?);
            let kept =
                held.map(
                    |admission| {
                        if admission.flags & Admission::BY_GRANT == 0 { admission } else { Admission::default() }
                    },
                );
            let value: [u8; size_of::<Admissions>()] = transmute!(kept);
            self.admitted.insert(key, value, 0).context("cannot withdraw an admitted address")?;
        }
        Ok(())
    }

    /// Removes all of a run's addresses. Each comes back with the next lookup that the run is allowed.
    pub fn withdraw_all(&mut self, cgroup_id: u64) {
        self.retain(cgroup_id, &[]);
    }

    /// Removes the addresses of a run and of its approved commands, except those under these `keys`.
    pub fn retain(&mut self, cgroup_id: u64, keys: &[u64]) {
        let is_dropped = |key: &&u64| *key & CGROUP_ID_MASK == cgroup_id && !keys.contains(key);
        for key in self.expiries.keys().filter(is_dropped).copied().collect::<Vec<_>>() {
            self.remove(key, |_| true);
            self.expiries.remove(&key);
        }
    }

    /// Removes all of a run's addresses, and frees its gateway's port.
    pub(crate) fn remove_entries(&mut self, cgroup_id: u64) {
        self.withdraw_all(cgroup_id);
        let own: Vec<_> = self.gateways.iter().flatten().filter(|(_, owner)| *owner == cgroup_id).collect();
        for (port, _) in own {
            let _ = self.gateways.remove(&port);
        }
    }
}
