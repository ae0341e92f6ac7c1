//! What the BPF programs report about an `execve`, besides the program's path.
//!
//! It follows a [`Record`](crate::event::Record) whose action is `ExecDetails` or `ExecOutside`, as that record's name:
//! a [`Details`], and then the text that it describes.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// How many of a process's ancestors are reported.
pub const MAX_ANCESTORS: usize = 12;
/// The most bytes of text: the place, and then the arguments.
pub const MAX_TEXT_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Ancestor {
    /// When the process began, on `CLOCK_BOOTTIME`.
    pub started_nanos: u64,
    /// The process id on the host.
    pub pid: u64,
    pub name: [u8; 16],
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Details {
    /// The parent comes first. The list ends at a pid of zero.
    pub ancestors: [Ancestor; MAX_ANCESTORS],
    /// The length of the text's first part. In a run, that is the working directory in the form of a record's path, or
    /// empty if it is too long. Outside a run, it is the program's path as the caller gave it, with a NUL.
    pub place_len: u32,
    /// Non-zero if the rest of the text is all the arguments, each with a NUL.
    pub is_whole: u32,
}
