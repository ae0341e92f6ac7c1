//! Plans the walks of a path through a table's automata, and combines their results.

use agsh_common::event::Cause;
use agsh_common::layers::FIRST_SWITCH;
use agsh_common::rights::Rights;
use agsh_common::table::{Device, MAX_STATES, Table};

use crate::kernel::opaque;
use crate::layers;

/// The end of a walk is its last state, and above that one of these outcomes.
pub const UNFINISHED: u64 = 0;
pub const REACHED: u64 = 1;
pub const FOLDED: u64 = 2;
pub const END_BITS: u32 = 18;

/// The walks that follow the one through the manifest's automaton. From the low bits up, it has the start state of the
/// guards' automaton, that of the layers', the layers that hold, and whether the device is private. A start of zero
/// stands for no walk.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Plan(u64);

impl Plan {
    #[inline(always)]
    pub fn new(table: &Table, run: u64, device: Device) -> Self {
        let own = opaque(u64::from(device.flags & Device::PRIVATE) << 48 | u64::from(device.guard_start()));
        // SAFETY: the pointer comes from a reference, so it points to a whole, live table.
        let layers = unsafe { agsh_plan_layers(table, run, device.id.into()) };
        Self(layers << 16 | own)
    }

    #[inline(always)]
    pub fn guard_start(self) -> u16 {
        self.0 as u16
    }

    #[inline(always)]
    pub fn has_layers(self) -> bool {
        (self.0 >> 16) as u16 != 0
    }

    /// Returns the start states of the walks, with the first in the low 16 bits.
    #[inline(always)]
    pub fn starts(self) -> u64 {
        agsh_starts(self.0)
    }

    /// Combines the `ends` of the walks, of which the last is in the low bits.
    #[inline(always)]
    pub fn conclude(self, table: &Table, ends: u64) -> Found {
        // SAFETY: the pointer comes from a reference, so it points to a whole, live table.
        let found = unsafe { agsh_conclude(table, self.0, ends) };
        if !self.has_layers() {
            return Found(found);
        }
        // This is not called from the other, since a hook's functions share 512 bytes of stack.
        // SAFETY: as above.
        Found(unsafe { agsh_apply_label(table, found, ends, self.0 >> 32) })
    }
}

/// This and the next two are global BPF functions, so the verifier does not follow their outcomes through a walk.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn agsh_plan_layers(table: *const Table, run: u64, device: u64) -> u64 {
    // SAFETY: the verifier proves that the pointer is null or to a whole table.
    let table = unsafe { table.as_ref() }.filter(|table| table.flags & Table::HAS_LAYERS != 0);
    let Some(table) = table else { return opaque(0) };
    let Some(device) = table.device(device as u32 ^ Device::LAYERS) else { return opaque(0) };
    let active = layers::active(table, run);
    let is_needed = active != 0 || table.flags & Table::THROWS_ON_READ != 0;
    opaque(if is_needed { u64::from(device.start) | u64::from(active) << 16 } else { 0 })
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn agsh_starts(plan: u64) -> u64 {
    if plan as u16 == 0 { plan >> 16 & 0xffff } else { plan & 0xffff_ffff }
}

#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn agsh_conclude(table: *const Table, plan: u64, mut ends: u64) -> u64 {
    // SAFETY: the verifier proves that the pointer is null or to a whole table.
    let Some(table) = (unsafe { table.as_ref() }) else { return 0 };
    if ends >> 16 & 3 == UNFINISHED {
        return Found::new(Rights::NONE, Cause::NoPath).0;
    }
    let mut rest = 0;
    let mut take = |slot: u32| {
        let (state, outcome) = (table.state(ends as u16), ends >> 16 & 3);
        let beneath = u64::from(table.step(ends as u16, b'/')) % MAX_STATES as u64;
        rest |= beneath << (Found::BENEATH + slot * MAX_STATES.ilog2());
        ends >>= END_BITS;
        // In a case-insensitive directory, any spelling may refer to a denied name. So a file gets only the rights
        // that every name in the directory has.
        if outcome == REACHED { (state.rights, Cause::Rules) } else { (state.least_beneath, Cause::FoldedNames) }
    };
    if (plan >> 16) as u16 != 0 {
        take(2);
    }
    let guards = if plan as u16 == 0 { None } else { Some(take(1)) };
    let (mut rights, mut cause) = take(0);
    if let Some((guarded, reason)) = guards
        && rights.limited_by(guarded) != rights
    {
        rights = rights.limited_by(guarded);
        cause = reason;
    }
    Found::new(rights, cause).0 | rest | ((plan >> 48) * Found::PRIVATE)
}

/// Takes from `found` what the `active` layers take where their walk has ended. This is a global BPF function, so the
/// verifier checks it only once.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn agsh_apply_label(table: *const Table, found: u64, end: u64, active: u64) -> u64 {
    // SAFETY: the verifier proves that the pointer is null or to a whole table.
    let Some(table) = (unsafe { table.as_ref() }) else { return 0 };
    let state = table.state(end as u16);
    let label = table.label(if end >> 16 & 3 == REACHED { state.rights } else { state.least_beneath });
    let lost = label.lost(active as u16);
    let throws = u64::from(label.throws) & !u64::from(active as u16 >> FIRST_SWITCH);
    let socket = if lost.contains(Rights::UNIX) { Found::LOST_SOCKET } else { 0 };
    found & !u64::from(lost.0) | socket | throws << Found::THROWS
}

/// What a table says about one path, packed into 64 bits because a BPF function can return only one register.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Found(pub u64);

impl Found {
    pub const PRIVATE: u64 = 1 << 12;
    const LOST_SOCKET: u64 = 1 << 13;
    const THROWS: u32 = 14;
    /// From this bit up is each automaton's state for the names beneath the path.
    const BENEATH: u32 = 22;

    #[inline(always)]
    pub fn new(rights: Rights, cause: Cause) -> Self {
        Self(u64::from(rights.0) | (cause as u64) << 8)
    }

    #[inline(always)]
    pub fn rights(self) -> Rights {
        Rights(self.0 as u8)
    }

    /// Returns the reason for these rights, as the number of a [`Cause`].
    #[inline(always)]
    pub fn cause(self) -> u8 {
        (self.0 >> 8) as u8 & 0xf
    }

    /// Returns the switches that reading the file throws, and that are not thrown yet.
    #[inline(always)]
    pub fn throws(self) -> u8 {
        (self.0 >> Self::THROWS) as u8
    }

    /// Returns whether a layer takes the right to reach a socket at this path.
    #[inline(always)]
    pub fn is_lost_socket(self) -> bool {
        self.0 & Self::LOST_SOCKET != 0
    }

    /// Returns whether two directories have the same rights, and give the same rights to every path beneath them.
    #[inline(always)]
    pub fn same_subtree(self, other: Self) -> bool {
        self.0 == other.0
    }

    /// Returns whether the file is on a file system that is private to the run, so that changes to it end with the run.
    #[inline(always)]
    pub fn is_private(self) -> bool {
        self.0 & Self::PRIVATE != 0
    }
}
