//! Looks up which run owns a gateway address, and which addresses a run may reach because its resolver returned them.

use agsh_common::marks::command_key;
use agsh_common::names::{Admissions, Admitted, MAX_ADMITTED_ON_A_HOST, SPANS_OF_AN_ADDRESS, gateway_port};
use agsh_common::net::{Address, NetRequest};
use agsh_common::run::MAX_RUNS;
use aya_ebpf::btf_maps::HashMap;
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::btf_map;

use crate::addresses::Ruling;
use crate::kernel::{Loop, forget, unknown_zero};
use crate::marks;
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

#[inline(always)]
pub fn admissions(key: u64, address: Address) -> Option<&'static Admissions> {
    // SAFETY: an entry is only ever replaced as a whole, and stays allocated until this program returns.
    unsafe { ADMITTED.get(Admitted { run: key, address }) }
}

/// Grants the request if a host name that the run or its approved command may reach resolved to its address, and that
/// entry has not expired.
#[inline(always)]
pub fn as_admitted(run: u64, request: &NetRequest) -> Ruling {
    // SAFETY: the pointer comes from a reference.
    let under = |key| Ruling(unsafe { agsh_as_admitted(key, request) });
    match under(run) {
        Ruling::GRANTED => Ruling::GRANTED,
        _ => under(command_key(run, marks::current(run).serial())),
    }
}

/// This is a global BPF function, so the verifier checks it only once.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn agsh_as_admitted(key: u64, request: *const NetRequest) -> u64 {
    // SAFETY: the verifier proves that the pointer is null or to a whole request.
    let Some(request) = (unsafe { request.as_ref() }) else { return Ruling::UNLISTED.0 };
    let Some(admissions) = admissions(key, request.address) else { return Ruling::UNLISTED.0 };
    // SAFETY: the helper has no preconditions.
    let now = unsafe { helper::bpf_ktime_get_boot_ns() };
    let mut search = FindAdmission { admissions, request, now, ruling: Ruling(unknown_zero()) };
    search.run(SPANS_OF_AN_ADDRESS as u32);
    forget(search.ruling.0)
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
