//! The state of the switches of `[[after]]`, which a run shares with its children, its engine and its servers.

use agsh_common::layers::{MAX_SWITCHES, MAX_SWITCHES_ON_A_HOST, SwitchIds, SwitchState};
use agsh_common::run::MAX_RUNS;
use aya_ebpf::btf_maps::HashMap;
use aya_ebpf::macros::btf_map;

use crate::kernel::{Barrier, opaque};
use crate::sandbox::ON_DEMAND;

#[btf_map]
static SWITCH_IDS: HashMap<u64, SwitchIds, MAX_RUNS, ON_DEMAND> = HashMap::new();

#[btf_map]
static SWITCHES: HashMap<u64, SwitchState, MAX_SWITCHES_ON_A_HOST, ON_DEMAND> = HashMap::new();

/// Returns the id of a run's switch, or zero if it has none with this index.
#[inline(always)]
pub fn id(run: u64, index: usize) -> u64 {
    // SAFETY: an entry is never modified, and stays allocated until this program returns.
    unsafe { SWITCH_IDS.get(run) }.and_then(|ids| ids.get(index).copied()).unwrap_or(0)
}

#[inline(always)]
pub fn state(id: u64) -> Option<&'static mut SwitchState> {
    // SAFETY: a map value stays allocated until this program returns, and holds only integers.
    SWITCHES.get_ptr_mut(id).map(|state| unsafe { &mut *state })
}

/// Returns a bit for each of the run's switches that is thrown. The run must have switches.
#[inline(always)]
pub fn thrown(run: u64) -> u8 {
    agsh_thrown(run) as u8
}

/// This is a global BPF function, so the verifier checks it only once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn agsh_thrown(run: u64) -> u64 {
    // SAFETY: an entry is never modified, and stays allocated until this program returns.
    let Some(ids) = (unsafe { SWITCH_IDS.get(run) }) else { return opaque((1 << MAX_SWITCHES) - 1) };
    // A send has copied its data by now. If another thread read that from a file which throws a switch, the loads below
    // must see the switch, and so must not be made ahead of the copy.
    Barrier::new().full();
    let mut thrown = 0;
    for (index, &id) in ids.iter().enumerate() {
        if id == 0 {
            break;
        }
        thrown |= agsh_is_thrown(id) << index;
    }
    opaque(thrown)
}

/// This is a global BPF function, so the verifier does not follow each combination of its outcomes.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn agsh_is_thrown(id: u64) -> u64 {
    opaque(state(id).is_none_or(|state| state.is_thrown != 0).into())
}
