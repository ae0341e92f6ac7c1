//! Which run the current task belongs to, and what a hook may answer.

use agsh_common::run::{CANARY_ERRNO, MAX_RUNS, MAX_TABLES, PARENT_LEVEL, REPORTED_KEYS, RunState};
use agsh_common::table::Table;
use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::btf_maps::{Array, HashMap, HashOfMaps};
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::btf_map;

use crate::kernel::{layout, opaque};

pub const ON_DEMAND: usize = BPF_F_NO_PREALLOC as usize;

/// Each run's table, by cgroup id, and its fallbacks. A table never changes; it can only be replaced whole.
#[btf_map]
static TABLES: HashOfMaps<u64, Array<Table, 1>, MAX_TABLES, ON_DEMAND> = HashOfMaps::new();

#[btf_map]
static RUNS: HashMap<u64, RunState, MAX_RUNS, ON_DEMAND> = HashMap::new();

/// A hook's answer: zero, or an errno.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Verdict(u64);

impl Verdict {
    pub const ALLOW: Self = Self(0);
    pub const EPERM: Self = Self(1);
    pub const EACCES: Self = Self(13);
    /// Makes `mv` and its like fall back to copying, which is checked file by file.
    pub const EXDEV: Self = Self(18);
    pub const ENOTTY: Self = Self(25);
    pub const EOPNOTSUPP: Self = Self(95);
    pub const EAFNOSUPPORT: Self = Self(97);
    pub const CANARY: Self = Self(CANARY_ERRNO as u64);
}

/// The run that the current task is confined to.
#[derive(Clone, Copy)]
pub struct Cage {
    /// Its cgroup's id.
    pub run: u64,
    pub table: &'static Table,
}

impl Cage {
    #[inline(always)]
    pub fn state(self) -> Option<&'static mut RunState> {
        state(self.run)
    }

    /// Remembers that the file or peer with this key was reported, and returns whether that is new.
    #[inline(always)]
    pub fn is_first(self, key: u64) -> bool {
        let Some(state) = self.state() else { return true };
        let slot = (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as usize % REPORTED_KEYS;
        core::mem::replace(&mut state.reported[slot], key) != key
    }

    /// The worker's process id on the host.
    #[inline(always)]
    pub fn worker(self) -> u32 {
        self.state().map_or(0, |state| state.worker)
    }
}

#[inline(always)]
pub fn state(run: u64) -> Option<&'static mut RunState> {
    // SAFETY: map values live until the program ends. Other processors write to this one too, and it
    // holds only numbers, for which every value is valid.
    RUNS.get_ptr_mut(run).map(|state| unsafe { &mut *state })
}

/// Answers with `check` for a task in a run, and allows everything to any other task.
#[inline(always)]
pub fn confined(check: impl FnOnce(Cage) -> Verdict) -> i32 {
    // Looking at ancestors, not at the task's own cgroup, covers any cgroup beneath a run's.
    // SAFETY: the helper has no preconditions.
    if unsafe { helper::bpf_get_current_ancestor_cgroup_id(PARENT_LEVEL) } != layout!(parent_cgroup) {
        return 0;
    }
    // SAFETY: as above.
    let run = unsafe { helper::bpf_get_current_ancestor_cgroup_id(PARENT_LEVEL + 1) };
    let mut table = table(run);
    if table.is_some_and(|table| table.fallbacks[0].from_nanos != 0) {
        table = self::table(agsh_key_now(run));
    }
    errno(match table {
        Some(table) => check(Cage { run, table }),
        None => without_table(run),
    })
}

#[inline(always)]
fn table(key: u64) -> Option<&'static Table> {
    // SAFETY: nothing writes to a table once it is in the map.
    unsafe { TABLES.get_value(&key, &0) }
}

/// The key of the table that holds for `run` now. Exported, so that the verifier does not follow each of
/// its outcomes through the rest of a hook.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn agsh_key_now(run: u64) -> u64 {
    // SAFETY: the helper has no preconditions.
    match table(run).map(|table| table.key_at(unsafe { helper::bpf_ktime_get_boot_ns() })) {
        Some(key @ 1..) => key,
        _ => run,
    }
}

#[inline(always)]
fn errno(verdict: Verdict) -> i32 {
    // 6.12 wants proof that the result lies between -4095 and 0. It follows a subtraction, but not a negation.
    opaque(0).wrapping_sub(opaque(verdict.0) & 0xff) as i32
}

/// A cgroup beneath agsh's that has no table is being prepared, or is no run at all.
#[inline(never)]
fn without_table(run: u64) -> Verdict {
    if state(run).is_some_and(|state| state.preparing != 0) {
        return Verdict::ALLOW;
    }
    // No run's log can take this, so it goes to the enforcer's own.
    aya_log_ebpf::warn!((), "denied a process in cgroup {}, which is not a run", run);
    Verdict::EACCES
}
