//! Finds the run and the table of the current task, and defines the verdicts that a hook can return.

use agsh_common::marks::command_key;
use agsh_common::run::{CANARY_ERRNO, MAX_RUNS, MAX_TABLES, REPORTED_KEYS, RunState};
use agsh_common::table::Table;
use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::btf_maps::{Array, HashMap, HashOfMaps};
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, generated as helper};
use aya_ebpf::macros::btf_map;

use crate::kernel::{layout, opaque};
use crate::marks;

pub const ON_DEMAND: usize = BPF_F_NO_PREALLOC as usize;

/// The policy table of each run, keyed by cgroup id, and the fallback tables that apply as its grants expire. A table
/// is immutable, and can only be replaced as a whole.
#[btf_map]
static TABLES: HashOfMaps<u64, Array<Table, 1>, MAX_TABLES, ON_DEMAND> = HashOfMaps::new();

#[btf_map]
static RUNS: HashMap<u64, RunState, MAX_RUNS, ON_DEMAND> = HashMap::new();

/// The result of a hook: zero to allow the operation, or a positive errno to deny it.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Verdict(u64);

impl Verdict {
    pub const ALLOW: Self = Self(0);
    pub const EPERM: Self = Self(1);
    pub const EACCES: Self = Self(13);
    /// This error makes `mv` and similar tools fall back to copying, and each copied file is then checked.
    pub const EXDEV: Self = Self(18);
    pub const ENOTTY: Self = Self(25);
    pub const EOPNOTSUPP: Self = Self(95);
    pub const EAFNOSUPPORT: Self = Self(97);
    pub const CANARY: Self = Self(CANARY_ERRNO as u64);
}

/// The sandbox of the current task: its run, and the table that applies to the run at this moment.
#[derive(Clone, Copy)]
pub struct Sandbox {
    /// The id of the run's cgroup.
    pub run: u64,
    pub table: &'static Table,
}

impl Sandbox {
    #[inline(always)]
    pub fn state(self) -> Option<&'static mut RunState> {
        state(self.run)
    }

    /// Marks the file or peer with this key as reported, and returns true if it was not marked before. The cache is
    /// direct-mapped, so a collision only causes a repeated report.
    #[inline(always)]
    pub fn is_first(self, key: u64) -> bool {
        let Some(state) = self.state() else { return true };
        let slot = (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as usize % REPORTED_KEYS;
        core::mem::replace(&mut state.reported[slot], key) != key
    }

    #[inline(always)]
    pub fn observes(self) -> bool {
        self.table.records & Table::OBSERVES != 0
    }

    /// Returns the worker's process id in the host's PID namespace.
    #[inline(always)]
    pub fn worker(self) -> u32 {
        self.state().map_or(0, |state| state.worker)
    }
}

#[inline(always)]
pub fn state(run: u64) -> Option<&'static mut RunState> {
    // SAFETY: a map value stays allocated until this program returns. Other CPUs write to it concurrently, but it holds
    // only integers, for which every bit pattern is valid.
    RUNS.get_ptr_mut(run).map(|state| unsafe { &mut *state })
}

/// Runs `check` if the current task is in a run, and returns its verdict as a hook's return value. A task outside
/// agsh's parent cgroup is always allowed.
#[inline(always)]
pub fn confined(check: impl FnOnce(Sandbox) -> Verdict) -> i32 {
    confined_or(|| 0, check)
}

/// Like [`confined`], but returns the result of `outside` for a task outside agsh's parent cgroup.
#[inline(always)]
pub fn confined_or(outside: impl FnOnce() -> i32, check: impl FnOnce(Sandbox) -> Verdict) -> i32 {
    // The test is on an ancestor cgroup and not on the task's own, so it also covers cgroups nested in a run's.
    // SAFETY: the helper has no preconditions.
    if unsafe { helper::bpf_get_current_ancestor_cgroup_id(layout!(parent_level) as i32) } != layout!(parent_cgroup) {
        return outside();
    }
    // SAFETY: the helper has no preconditions.
    let run = unsafe { helper::bpf_get_current_ancestor_cgroup_id(layout!(run_level) as i32) };
    let mut table = table(run);
    if table.is_some_and(|table| table.fallbacks[0].from_nanos != 0 || table.flags & Table::HAS_COMMANDS != 0) {
        table = self::table(agsh_key_now(run));
    }
    errno(match table {
        Some(table) => check(Sandbox { run, table }),
        None => without_table(run),
    })
}

#[inline(always)]
pub fn table(key: u64) -> Option<&'static Table> {
    // SAFETY: nothing writes to a table once it is in the map.
    unsafe { TABLES.get_value(&key, &0) }
}

/// Returns the key of the table that applies to the current thread now. This is a global BPF function, so the
/// verifier does not follow each of its outcomes through the rest of a hook.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn agsh_key_now(run: u64) -> u64 {
    let has_commands = table(run).is_some_and(|table| table.flags & Table::HAS_COMMANDS != 0);
    key_now(run, if has_commands { marks::current(run).serial() } else { 0 })
}

/// Returns the key of the table that applies now to the processes of `run` that have this serial number. Once its grant
/// has expired, a command's table falls back to the run's key.
#[inline(always)]
pub fn key_now(run: u64, serial: u32) -> u64 {
    match if serial == 0 { run } else { agsh_fallback_now(command_key(run, serial), run) } {
        key if key == run => agsh_fallback_now(run, run),
        key => key,
    }
}

/// Returns `key`, or that of its table's current fallback, or `missing` if it has no table. This is a global BPF
/// function, so the verifier checks it only once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn agsh_fallback_now(key: u64, missing: u64) -> u64 {
    // SAFETY: the helper has no preconditions.
    match table(key).map(|table| table.key_at(unsafe { helper::bpf_ktime_get_boot_ns() })) {
        None => missing,
        Some(0) => key,
        Some(fallback) => fallback,
    }
}

#[inline(always)]
pub fn errno(verdict: Verdict) -> i32 {
    // The verifier of Linux 6.12 requires proof that the result is between -4095 and 0. It tracks bounds through a
    // subtraction, but not through a negation.
    opaque(0).wrapping_sub(opaque(verdict.0) & 0xff) as i32
}

/// Decides for a cgroup under agsh's parent cgroup that has no table. A run that is still being prepared is allowed.
/// Any other such cgroup is not a run, and is denied.
#[inline(never)]
fn without_table(run: u64) -> Verdict {
    if let Some(state) = state(run).filter(|state| state.preparing != 0) {
        // The cgroup's first process is the worker.
        if state.worker == 0 {
            state.worker = (bpf_get_current_pid_tgid() >> 32) as u32;
        }
        return Verdict::ALLOW;
    }
    // There is no run to attribute an event to, so the message goes to the enforcer's own log.
    aya_log_ebpf::warn!((), "denied a process in cgroup {}, which is not a run", run);
    Verdict::EACCES
}
