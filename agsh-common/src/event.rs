//! What the kernel reports through the ring buffer: a [`Record`], and then a name.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

use crate::net::Address;
use crate::rights::Rights;

/// What a process tried. Records outlast an upgrade, so here and in [`Cause`] a new variant goes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Action {
    Open,
    Create,
    Remove,
    RenameFrom,
    RenameTo,
    Link,
    SetAttributes,
    ReadAttributes,
    Watch,
    Ioctl,
    Exec,
    MapExecutable,
    Connect,
    Send,
    Bind,
    Listen,
    CreateSocket,
    SourceRoute,
    Signal,
    Trace,
    Schedule,
    TerminalInput,
    Mount,
    UserNamespace,
    Bpf,
    Receive,
    SocketOption,
}

/// Why it was decided so.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Cause {
    /// The run's table.
    Rules,
    /// The file would have more rights under its new name, or the directory's contents other rights.
    ChangesRights,
    /// The path leads through a directory that takes several spellings for one name.
    FoldedNames,
    /// The file system was not mounted in the run when it started.
    UnknownDevice,
    /// The path is too deep, kept changing, or does not lead to its file system's root.
    NoPath,
    /// A pipe or memory file, which has no path.
    Anonymous,
    /// A socket that the run itself made.
    OwnSocket,
    /// No manifest grants this.
    Forbidden,
    /// The run's resolver admitted the address.
    Name,
    /// The address is a gateway, and this is no way to reach it.
    Gateway,
    /// The file has another hard link, which the run did not make.
    HardLinked,
    /// The directory's name is protected, or is on the way to one that is.
    Pinned,
    /// No symbolic link can be made there.
    NoLinks,
}

/// The fixed part of an event.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Record {
    /// The run's cgroup id.
    pub run: u64,
    /// `CLOCK_BOOTTIME`.
    pub time_nanos: u64,
    pub address: Address,
    pub process_name: [u8; 16],
    /// On the host.
    pub pid: u32,
    /// Ties the event to a verb call, by a number of the run's PID namespace: the thread if the worker
    /// itself acted, otherwise the session of the ancestor that is the worker's child.
    pub origin: u32,
    /// For a path, its device. For an address, the request's flags. Otherwise what identifies the
    /// target: a process id, an ioctl, a socket family.
    pub detail: u32,
    pub port: u16,
    /// How many bytes after the record are its name. A path is given from its last component up,
    /// each followed by `/`; the name of an abstract socket is given as it is.
    pub name_len: u16,
    /// An [`Action`].
    pub action: u8,
    /// A [`Cause`].
    pub cause: u8,
    /// The rights that were needed; for a denial, only those that were missing.
    pub need: Rights,
    pub flags: u8,
    pub padding: u32,
}

impl Record {
    pub const DENIED: u8 = 1;
    /// The name is a path.
    pub const PATH: u8 = 1 << 1;
    /// The path was too long, and lacks its first components.
    pub const CUT: u8 = 1 << 2;
    /// The name is an abstract socket's.
    pub const ABSTRACT: u8 = 1 << 3;
    /// `address` and `port` are set.
    pub const ADDRESS: u8 = 1 << 4;
    /// The path of a denial is an existing directory.
    pub const DIRECTORY: u8 = 1 << 5;
}
