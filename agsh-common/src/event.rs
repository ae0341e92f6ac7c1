//! The events that the BPF programs write to the ring buffer. Each is a [`Record`] followed by a name.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

use crate::marks::{CGROUP_ID_BITS, CGROUP_ID_MASK, Marks};
use crate::net::Address;
use crate::rights::Rights;

/// The operation that a process attempted. Unread records survive an upgrade, so add new variants only at the end, here
/// and in [`Cause`].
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
    /// A file got another name, through which it can be changed.
    LinkFrom,
    /// Not an operation. The record has the [details](crate::exec) of the same process's next `Exec`, and the device of
    /// its working directory.
    ExecDetails,
    /// A program that the host names was started outside a run. The record has the [details](crate::exec). Its `detail`
    /// is the user's id, and its `origin` counts the events of this kind that were dropped before it.
    ExecOutside,
    /// A change to the resource limit that holds a process's marks.
    ChangeMarks,
}

/// Why the operation was allowed or denied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Cause {
    /// The rules in the run's table decided.
    Rules,
    /// A rename or link would give the file more rights, or would change the rights of the directory's contents.
    ChangesRights,
    /// The path goes through a case-insensitive directory.
    FoldedNames,
    /// The file system was not mounted in the run when it started.
    UnknownDevice,
    /// The path is too deep, kept changing during the walk, or is not connected to its file system's root.
    NoPath,
    /// The file is a pipe or a memory file, which has no path.
    Anonymous,
    /// The run itself created the socket.
    OwnSocket,
    /// No manifest can grant this operation.
    Forbidden,
    /// The run's resolver returned the address for a granted host name.
    Name,
    /// The address belongs to a gateway, and the operation is not a permitted way to reach it.
    Gateway,
    /// The file has another hard link, which the run did not make.
    HardLinked,
    /// The directory is a protected path, or an ancestor of one.
    Pinned,
    /// No symlink may be created at the path.
    NoLinks,
    /// The other process is not under all the rules of `[[programs]]` that this one is under.
    Unrestricted,
    /// Reading the file throws a switch under its old name, and would not under the new one.
    LeavesSwitch,
}

/// The fixed part of an event.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Record {
    /// The run's cgroup id, and above it the process's marks. See [`Self::cgroup_id`] and [`Self::marks`].
    pub run: u64,
    /// The time of the event, on `CLOCK_BOOTTIME`.
    pub time_nanos: u64,
    /// For a path, `low` is the id of the thread on the host, which pairs the two events of a rename or a link.
    pub address: Address,
    pub process_name: [u8; 16],
    /// The process id in the services' PID namespace.
    pub pid: u32,
    /// Links the event to a verb call. It is an id in the run's PID namespace: the thread id if the worker itself
    /// acted, and otherwise the session id of the ancestor process that is the worker's child.
    pub origin: u32,
    /// For a path, its device. For an address, the request's flags. Otherwise a number that identifies the target, such
    /// as a process id, an ioctl or a socket family.
    pub detail: u32,
    pub port: u16,
    /// The length of the name that follows the record. A path is stored in reverse, last component first, with `/`
    /// after each component. An abstract socket's name is stored unchanged.
    pub name_len: u16,
    /// An [`Action`].
    pub action: u8,
    /// A [`Cause`].
    pub cause: u8,
    /// The rights that were needed; for a denial, only those that were missing.
    pub need: Rights,
    pub flags: u8,
    /// Like `pid`, the id of the command that the process belongs to, if the run's own command started that one.
    /// With [`Self::UNDER_THREAD`], it is instead the worker's thread that started the process's subreaper.
    pub command: u32,
}

impl Record {
    pub const DENIED: u8 = 1;
    /// The name is a path.
    pub const PATH: u8 = 1 << 1;
    /// The path was too long, so its first components are missing.
    pub const CUT: u8 = 1 << 2;
    /// The name is an abstract socket's.
    pub const ABSTRACT: u8 = 1 << 3;
    /// `address` and `port` are set.
    pub const ADDRESS: u8 = 1 << 4;
    /// The path of a denial is an existing directory.
    pub const DIRECTORY: u8 = 1 << 5;
    /// `command` is a thread id in the run's PID namespace.
    pub const UNDER_THREAD: u8 = 1 << 6;
    /// The worker acted, for the process that the record names.
    pub const BY_WORKER: u8 = 1 << 7;

    pub const fn cgroup_id(&self) -> u64 {
        self.run & CGROUP_ID_MASK
    }

    #[inline(always)]
    pub const fn marks(&self) -> Marks {
        Marks((self.run >> CGROUP_ID_BITS) as u32)
    }
}
