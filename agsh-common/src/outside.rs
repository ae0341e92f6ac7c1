//! The programs that a host logs or refuses when they are started outside a run.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::run::Share;

pub const MAX_PROGRAMS: usize = 256;
pub const MAX_PROGRAM_NAME_BYTES: usize = 63;

/// The key of the map `PROGRAMS`: a file's name, padded with zeros. The value is an [`Outside`].
pub type ProgramName = [u8; MAX_PROGRAM_NAME_BYTES + 1];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Outside {
    Log = 1,
    Refuse,
}

/// The one value of the map `OUTSIDE`. All processes outside runs together get the share of the ring buffer of one run.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct OutsideState {
    pub share: Share,
    /// How many events have been dropped since the last that was not.
    pub lost: u64,
}
