//! Looks up which run owns a gateway address, and which addresses a run may reach because its resolver returned them.

use agsh_common::names::{Admissions, Admitted, MAX_ADMITTED_ON_A_HOST, SPANS_OF_AN_ADDRESS, gateway_port};
use agsh_common::net::{Address, NetRequest};
use agsh_common::run::MAX_RUNS;
use aya_ebpf::btf_maps::HashMap;
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::btf_map;

use crate::addresses::Ruling;
use crate::kernel::{Loop, forget, unknown_zero};
use crate::sandbox::ON_DEMAND;

/// Maps the port of each gateway to the cgroup id of its run.
#[btf_map]
static GATEWAYS: HashMap<u32, u64, MAX_RUNS, ON_DEMAND> = HashMap::new();

#[btf_map]
static ADMITTED: HashMap<Admitted, Admissions, MAX_ADMITTED_ON_A_HOST, ON_DEMAND> = HashMap::new();

/// Returns the cgroup id of the run whose gateway has this address, or zero if there is none.
#[inline(always)]
pub fn gateway_owner(address: Address) -> u64 {
    let Some(port) = gateway_port(address) else { return 0 };
    // SAFETY: an entry is never modified, and stays allocated until this program returns.
    unsafe { GATEWAYS.get(u32::from(port)) }.map_or(0, |run| *run)
}

/// Grants the request if a host name from the manifest resolved to its address, and that entry has not expired.
#[inline(never)]
pub fn as_admitted(run: u64, request: &NetRequest) -> Ruling {
    // SAFETY: an entry is only ever replaced as a whole, and stays allocated until this program returns.
    let Some(admissions) = (unsafe { ADMITTED.get(Admitted { run, address: request.address }) }) else {
        return Ruling::UNLISTED;
    };
    // SAFETY: the helper has no preconditions.
    let now = unsafe { helper::bpf_ktime_get_boot_ns() };
    let mut search = FindAdmission { admissions, request, now, ruling: Ruling(unknown_zero()) };
    search.run(SPANS_OF_AN_ADDRESS as u32);
    Ruling(forget(search.ruling.0))
}

#[repr(C)]
struct FindAdmission<'a> {
    admissions: &'a Admissions,
    request: &'a NetRequest,
    now: u64,
    ruling: Ruling,
}

impl Loop for FindAdmission<'_> {
    #[inline(always)]
    fn step(&mut self, index: u64) -> bool {
        let allows = self.admissions[index as usize % SPANS_OF_AN_ADDRESS].allows(self.request, self.now);
        if allows {
            self.ruling = Ruling::GRANTED;
        }
        !allows
    }
}
