//! Layers: the sets of denies that hold only for some processes of a run, or only from some time on.
//!
//! Each rule of `[[programs]]` that takes rights away is one of the first eight layers, and each switch of `[[after]]`
//! is one of the next seven. A set of layers is a `u16` with a bit for each.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::event::Record;
use crate::rights::Rights;

pub const MAX_PROGRAM_LAYERS: usize = 8;
pub const FIRST_SWITCH: usize = MAX_PROGRAM_LAYERS;
pub const MAX_SWITCHES: usize = 7;
pub const MAX_SWITCHES_ON_A_HOST: usize = MAX_SWITCHES * crate::run::MAX_RUNS;

/// The number of [`Label`]s in a table.
pub const MAX_LABELS: usize = 256;

/// What the layers make of one path. In the layers' automaton, a state has a label's index in place of its rights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Label {
    /// For each bit of [`Rights`] but the last, the layers that take that right.
    pub taken_by: [u16; 7],
    /// The switches that reading the path throws.
    pub throws: u16,
}

impl Label {
    /// The length of a label, in entries of [`Table::transitions`](crate::table::Table::transitions).
    pub const WORDS: usize = 8;

    /// Returns the rights that the `active` layers take.
    #[inline(always)]
    pub fn lost(&self, active: u16) -> Rights {
        let lost = self.taken_by.iter().rev().fold(0, |lost, layers| lost << 1 | u8::from(layers & active != 0));
        // The right to a vetted write goes with the right to write.
        Rights(lost | (lost & Rights::WRITE.0) << 6)
    }
}

/// The value of the map `SWITCH_IDS`, whose key is a run's cgroup id: the key in `SWITCHES` of each of the run's
/// switches, and then zeros.
pub type SwitchIds = [u64; MAX_SWITCHES];

/// Returns the key of a switch, from the cgroup id of the topmost run that has it.
pub const fn switch_id(owner: u64, index: usize) -> u64 {
    owner | (index as u64) << 56
}

/// The most bytes of a path that are kept with a thrown switch.
pub const CAUSE_BYTES: usize = 1024;

/// The value of the map `SWITCHES`. A switch that is not in the map counts as thrown.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct SwitchState {
    pub is_thrown: u32,
    /// Non-zero once the rest describes the event that threw the switch. It is kept here because the ring buffer can
    /// lose an event.
    pub is_described: u32,
    pub record: Record,
    pub name: [u8; CAUSE_BYTES],
    /// Room for one more component, which the verifier needs.
    pub slack: [u8; 256],
}
