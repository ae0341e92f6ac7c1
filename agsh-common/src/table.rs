//! A run's compiled manifest.
//!
//! Paths are matched by a minimal byte automaton, in the coordinates that the kernel has at every
//! hook: a device, and the path within that file system. The walk starts in the device's state, which
//! stands for the file system's root, and feeds `/` and then the name for each component below it.
//! Because the automaton is minimal, two directories give their contents the same rights exactly
//! when `/` leads both to the same state.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::layers::{Label, MAX_LABELS};
use crate::net::{MAX_NET_RULES, NetRule};
use crate::rights::Rights;

/// The most states in one table.
pub const MAX_STATES: usize = 1 << 14;
/// The most transitions, which is states times byte classes. At two bytes each, this keeps a table near 1 MiB.
pub const MAX_TRANSITIONS: usize = 1 << 19;
/// The number of slots in the open-addressed hash table of devices.
pub const DEVICE_SLOTS: usize = 1 << 12;
/// The most slots that are probed for one device.
pub const DEVICE_PROBES: usize = 4;
/// Set in a transition whose target state loops on every byte but `/`, so the walk can skip the rest of the name.
pub const NAME_DECIDED: u16 = 1 << 15;
/// The pseudo-device of abstract Unix sockets. Its walk consumes the bare name, with no leading `/`.
pub const ABSTRACT_SOCKETS: u32 = u32::MAX;

/// The most grants that one run can hold at once. Each may expire at a different time, and so needs its own table.
pub const MAX_FALLBACKS: usize = 8;

/// A reference to the table that applies once a grant has expired. A table lists its fallbacks in order of time.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Fallback {
    /// When the fallback takes effect, on `CLOCK_BOOTTIME`. Zero marks a free slot.
    pub from_nanos: u64,
    /// The fallback table's key in the map of tables.
    pub key: u64,
}

/// A file system that the run can see.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Device {
    /// The device number in the kernel's encoding, `major << 20 | minor`. Zero marks a free slot.
    pub id: u32,
    /// The automaton's state for the root directory of the file system.
    pub start: u16,
    pub flags: u16,
}

impl Device {
    /// The file system is private to this run and disappears with it, so changes to it are not logged.
    pub const PRIVATE: u16 = 1;
    /// The file system is case-insensitive, so a rule could be bypassed by spelling a name differently.
    pub const FOLDS_NAMES: u16 = 1 << 1;

    /// Flipping this bit of a device's number gives its slot in the automaton of the reads that need no report: those
    /// that an observing run's manifest declares, or those that no layer concerns. No driver has a major number this
    /// high.
    pub const DECLARED: u32 = 1 << 31;
    /// Likewise for the automaton of the layers. It has no slot for a device that they do not concern.
    pub const LAYERS: u32 = 1 << 30;

    /// The bits of `flags` from this one up hold [`Self::guard_start`].
    pub const GUARD_SHIFT: u16 = 2;

    /// Returns the root directory's state in the second automaton, which holds the guards' limits on changes, or zero
    /// if there is none.
    #[inline(always)]
    pub const fn guard_start(self) -> u16 {
        self.flags >> Self::GUARD_SHIFT
    }

    /// Returns the slot to try at the `probe`th attempt to insert or find `id`.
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
    /// The transition that most names beneath those paths take, including [`NAME_DECIDED`].
    pub usual: u16,
    /// The first letters, in either case, for which a name takes [`Self::usual`]. Bit `byte & 0x1f` stands for `byte`,
    /// so the punctuation from 0x40 to 0x7f counts as letters too.
    pub usual_letters: u32,
}

impl State {
    /// Whether a name that begins with `byte` is known to lead to [`Self::usual`].
    #[inline(always)]
    pub const fn is_usual(&self, byte: u8) -> bool {
        byte & 0xc0 == 0x40 && self.usual_letters >> (byte & 0x1f) & 1 != 0
    }
}

/// Everything that the BPF programs need to decide for one run. Indexes are masked instead of checked, because a table
/// is valid by construction and the verifier only needs to see a bound.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Table {
    /// The number of byte classes, which is the length of a row of `transitions`.
    pub stride: u32,
    /// How many of `net` are in use.
    pub net_len: u32,
    /// Bits such as [`Self::RESOLVES`], and above them the number of the layers' rules at the end of `net`.
    pub flags: u32,
    /// With [`Self::EVERY_READ`] or [`Self::OBSERVES`], the run's first use of each right on each file is reported.
    /// With [`Device::DECLARED`], a read needs no further look if that automaton grants it.
    pub records: u32,
    /// The tables that apply as grants expire. Empty unless the run holds a grant that expires.
    pub fallbacks: [Fallback; MAX_FALLBACKS],
    pub classes: [u8; 256],
    /// This array comes before the other large ones, so that its offset fits in a BPF load's 16-bit offset field.
    pub states: [State; MAX_STATES],
    pub devices: [Device; DEVICE_SLOTS],
    pub net: [NetRule; MAX_NET_RULES],
    /// The next state, perhaps with [`NAME_DECIDED`], at `state * stride + class`. If the table has layers, the end of
    /// the array holds their labels.
    pub transitions: [u16; MAX_TRANSITIONS],
}

impl Table {
    /// Bits of `flags`. With the first, the run may resolve names, and so needs UDP.
    pub const RESOLVES: u32 = 1;
    pub const HAS_LAYERS: u32 = 1 << 1;
    pub const HAS_SWITCHES: u32 = 1 << 2;
    /// Reading some path throws a switch.
    pub const THROWS_ON_READ: u32 = 1 << 3;
    /// An approved command has a table of its own.
    pub const HAS_COMMANDS: u32 = 1 << 4;
    pub const LAYER_RULES_SHIFT: u32 = 16;
    /// The index in `transitions` of the first label.
    pub const FIRST_LABEL: usize = MAX_TRANSITIONS - MAX_LABELS * Label::WORDS;

    /// Bits of `records`.
    pub const EVERY_READ: u32 = 1;
    /// The table's rules are wider than the run's manifest, which is only observed.
    pub const OBSERVES: u32 = 1 << 1;

    /// Returns the key of the fallback table that applies at `now_nanos`, or zero if this table applies.
    #[inline(always)]
    pub fn key_at(&self, now_nanos: u64) -> u64 {
        // A free slot's zero wraps around to `u64::MAX`, so it is never due.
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

    /// Returns the label whose index a state of the layers' automaton has in place of rights.
    #[inline(always)]
    pub fn label(&self, index: Rights) -> Label {
        let word = |offset: usize| self.transitions[Self::FIRST_LABEL + usize::from(index.0) * Label::WORDS + offset];
        Label { taken_by: [word(0), word(1), word(2), word(3), word(4), word(5), word(6)], throws: word(7) }
    }

    /// Like [`Self::rights`], for what the layers make of `path`.
    pub fn label_of(&self, device: u32, path: &[u8]) -> Label {
        let Some(device) = self.device(device ^ Device::LAYERS) else { return Label::default() };
        if device.flags & Device::FOLDS_NAMES != 0 && !path.is_empty() {
            return self.label(self.state(device.start).least_beneath);
        }
        self.label(self.state(path.iter().fold(device.start, |state, &byte| self.step(state, byte))).rights)
    }

    /// Returns the layers' address rule with this index. They are counted from the end of `net`.
    #[inline(always)]
    pub fn layer_rule(&self, index: usize) -> &NetRule {
        &self.net[!index % MAX_NET_RULES]
    }

    /// Returns the rights of `path` within the file system `device`. `path` has the form `/a/b`, or is empty for the
    /// root. The BPF programs take the same steps, but read the names from dentries.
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
