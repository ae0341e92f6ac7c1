//! A run's compiled manifest.
//!
//! Paths are matched by a minimal byte automaton, in the coordinates that the kernel has at every
//! hook: a device, and the path within that file system. The walk starts in the device's state, which
//! stands for the file system's root, and feeds `/` and then the name for each component below it.
//! Because the automaton is minimal, two directories give their contents the same rights exactly
//! when `/` leads both to the same state.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::net::{MAX_NET_RULES, NetRule};
use crate::rights::Rights;

/// States of one automaton.
pub const MAX_STATES: usize = 1 << 14;
/// States times byte classes. At two bytes each, this keeps a table near 1 MiB.
pub const MAX_TRANSITIONS: usize = 1 << 19;
/// Slots of the open-addressed device table.
pub const DEVICE_SLOTS: usize = 1 << 12;
/// How far from its home slot a device may lie.
pub const DEVICE_PROBES: usize = 4;
/// Set in a transition whose target no byte but `/` leaves, so that the rest of the name is skipped.
pub const NAME_DECIDED: u16 = 1 << 15;
/// The stand-in device of abstract Unix sockets. Its walk feeds the bare name, with no leading `/`.
pub const ABSTRACT_SOCKETS: u32 = u32::MAX;

/// Grants that one run can hold at once. Each may end at a time of its own, and so needs a table.
pub const MAX_FALLBACKS: usize = 8;

/// The table that takes over when a grant ends. They are listed from the earliest on.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Fallback {
    /// By `CLOCK_BOOTTIME`. Zero marks a free slot.
    pub from_nanos: u64,
    /// Its key in the map of tables.
    pub key: u64,
}

/// A file system that the run can see.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Device {
    /// The kernel's own encoding, `major << 20 | minor`. Zero marks a free slot.
    pub id: u32,
    /// The state of its root directory.
    pub start: u16,
    pub flags: u16,
}

impl Device {
    /// Made for this run and gone with it, so changes to it are not logged.
    pub const PRIVATE: u16 = 1;
    /// It takes several spellings for one name, so no name on it can be trusted.
    pub const FOLDS_NAMES: u16 = 1 << 1;

    /// The bits above those hold [`Self::guard_start`].
    pub const GUARD_SHIFT: u16 = 2;

    /// The state of its root in the second automaton, which has the guards' limits on changes. Zero if there is none.
    #[inline(always)]
    pub const fn guard_start(self) -> u16 {
        self.flags >> Self::GUARD_SHIFT
    }

    /// The slot that the `probe`th attempt to place or find `id` looks at.
    #[inline(always)]
    pub const fn slot(id: u32, probe: usize) -> usize {
        ((id.wrapping_mul(0x9e37_79b1) >> 20) as usize + probe) & (DEVICE_SLOTS - 1)
    }
}

/// What is known about the paths that end in one state.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct State {
    /// The rights of those paths.
    pub rights: Rights,
    /// The rights that everything beneath them has, whatever its name.
    pub least_beneath: Rights,
    /// Where most names beneath them lead, with [`NAME_DECIDED`].
    pub usual: u16,
    /// A name that begins with one of these letters, in either case, leads there. Each has the bit of its place in
    /// the alphabet, and the signs among them in ASCII count as letters.
    pub usual_letters: u32,
}

impl State {
    /// Whether a name that begins with `byte` is known to lead to [`Self::usual`].
    #[inline(always)]
    pub const fn is_usual(&self, byte: u8) -> bool {
        byte & 0xc0 == 0x40 && self.usual_letters >> (byte & 0x1f) & 1 != 0
    }
}

/// All that the kernel needs to decide for one run. Indexes are masked, not checked: a table is
/// valid by construction, and the verifier must see the bound.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Table {
    /// The number of byte classes, which is the length of a row of `transitions`.
    pub stride: u32,
    /// How many of `net` are in use.
    pub net_len: u32,
    /// Non-zero if the run has names to look up, and so a use for UDP.
    pub resolves: u32,
    /// Non-zero if its first use of each right on each file is to be reported.
    pub records: u32,
    /// Empty unless the run holds a grant that ends.
    pub fallbacks: [Fallback; MAX_FALLBACKS],
    pub classes: [u8; 256],
    /// It starts within reach of a load's own offset.
    pub states: [State; MAX_STATES],
    pub devices: [Device; DEVICE_SLOTS],
    pub net: [NetRule; MAX_NET_RULES],
    /// The next state, perhaps with [`NAME_DECIDED`], at `state * stride + class`.
    pub transitions: [u16; MAX_TRANSITIONS],
}

impl Table {
    /// The key of the table that holds at this time, or zero for this one.
    #[inline(always)]
    pub fn key_at(&self, now_nanos: u64) -> u64 {
        // A free slot wraps around to the end of time.
        let due = |fallback: &Fallback| fallback.from_nanos.wrapping_sub(1) < now_nanos;
        self.fallbacks.iter().fold(0, |key, fallback| if due(fallback) { fallback.key } else { key })
    }

    #[inline(always)]
    pub fn device(&self, id: u32) -> Option<Device> {
        (0..DEVICE_PROBES).map(|probe| self.devices[Device::slot(id, probe)]).find(|device| device.id == id && id != 0)
    }

    /// The transition from `state` on `byte`. Both the argument and the result may carry [`NAME_DECIDED`].
    #[inline(always)]
    pub fn step(&self, state: u16, byte: u8) -> u16 {
        let row = (usize::from(state) & (MAX_STATES - 1)) * self.stride as usize;
        self.transitions[(row + usize::from(self.classes[usize::from(byte)])) & (MAX_TRANSITIONS - 1)]
    }

    #[inline(always)]
    pub fn state(&self, state: u16) -> State {
        self.states[usize::from(state) & (MAX_STATES - 1)]
    }

    /// The rights of `path` within the file system `device`: empty for its root, otherwise `/a/b`.
    /// The kernel takes the same steps, reading the names from its directory entries.
    pub fn rights(&self, device: u32, path: &[u8]) -> Rights {
        let Some(device) = self.device(device) else { return Rights::NONE };
        let from = |start| {
            if device.flags & Device::FOLDS_NAMES != 0 && !path.is_empty() {
                return self.state(start).least_beneath;
            }
            self.state(path.iter().fold(start, |state, &byte| self.step(state, byte))).rights
        };
        match device.guard_start() {
            0 => from(device.start),
            start => from(device.start).limited_by(from(start)),
        }
    }
}
