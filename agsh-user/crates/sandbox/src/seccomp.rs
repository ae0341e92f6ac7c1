//! The system call filter, for what LSM hooks see poorly or not at all.

use agsh_base::error::{Context as _, Result};
use agsh_sys::notify::Listener;
use agsh_sys::seccomp::Filter;
use libseccomp::{ScmpAction, ScmpArch, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall};
use nix::errno::Errno;

use crate::git_filter;

const BINARY_TREE: u32 = 2;
const INSTALLING: &str = "cannot install the seccomp filter";

/// Refused as if the kernel lacked them, which programs know how to fall back from.
const ABSENT: &[&str] = &[
    // It can start a child in another cgroup, and a filter cannot read its flags. EPERM would break libc.
    "clone3",
    // Its workers borrow credentials, and make calls that no filter sees.
    "io_uring_setup",
    "io_uring_enter",
    "io_uring_register",
    // The user's keyrings are shared with their processes outside the run.
    "add_key",
    "keyctl",
    "request_key",
];

/// Refused outright. Most need a capability that a run lacks anyway.
const FORBIDDEN: &[&str] = &[
    "chroot",
    "fsconfig",
    "fsmount",
    "fsopen",
    "fspick",
    "mount_setattr",
    "move_mount",
    "open_tree",
    "pivot_root",
    "setns",
    "umount",
    "umount2",
    // It opens a file by number, with no path to judge.
    "open_by_handle_at",
    // These watch other processes, read the kernel's log, or stall the kernel at a chosen point.
    "perf_event_open",
    "syslog",
    "userfaultfd",
];

/// Calls from this number on are refused as if the kernel lacked them, so that a new kernel brings no new way around the
/// rules. libseccomp may know none of them, and their numbers are the same for 32-bit programs. The first is
/// `open_tree_attr`; `listns` and `fchroot` are among the rest.
const FIRST_UNREVIEWED: u32 = 467;
/// Later calls that are known to pass the hooks or to be harmless: `file_getattr`, `file_setattr` and `rseq_slice_yield`.
const REVIEWED: [u32; 3] = [468, 469, 471];
/// A delegation on a directory stalls each process outside the run that changes a name in it.
const F_SETDELEG: u64 = 1040;

/// Refused by hooks in the bpf tier, where each attempt is then in the log.
const FORBIDDEN_WITHOUT_HOOKS: &[&str] = &["bpf", "mount"];

/// What the filter must know to close, in the Landlock tier, what Landlock leaves open.
#[derive(Clone, Copy)]
pub(crate) struct Unhooked {
    /// Whether any rule grants the protocol.
    pub tcp: bool,
    pub udp: bool,
    pub holds_truncation: bool,
}

/// Those of the bpf tier, which are the same for every run.
pub struct Filters {
    plain: Filter,
    /// It also stops git's writes. Each open would pay for a second filter.
    vetting: Filter,
}

impl Filters {
    pub fn compile() -> Result<Self> {
        Ok(Self { plain: compile(None, false)?, vetting: compile(None, true)? })
    }

    pub(super) fn install(&self, has_vetted: bool) -> Result<Option<Listener>> {
        match has_vetted.then(|| Listener::install(&self.vetting)) {
            // A process can have one listener, and a container manager has taken it. Vetted writes are denied.
            None | Some(Err(Errno::EBUSY)) => self.plain.install().map(|()| None),
            Some(listener) => listener.map(Some),
        }
        .context(INSTALLING)
    }
}

/// For the bpf tier, on a kernel where no hook does it.
pub(crate) fn refuse_user_namespaces() -> Result<()> {
    build(false, close_user_namespaces)?.install().context(INSTALLING)
}

fn compile(unhooked: Option<Unhooked>, vets: bool) -> Result<Filter> {
    build(vets, |refuse| {
        ABSENT.iter().try_for_each(|name| refuse(name, libc::ENOSYS, &[]))?;
        FORBIDDEN.iter().try_for_each(|name| refuse(name, libc::EPERM, &[]))?;
        // This is the answer of a kernel that has no delegations.
        for name in ["fcntl", "fcntl64"] {
            refuse(name, libc::EINVAL, &[command_is(F_SETDELEG)])?;
        }
        unhooked.map_or(Ok(()), |unhooked| unhooked.close(refuse))
    })
}

fn build(vets: bool, add_rules: impl FnOnce(&mut Refuse<'_>) -> Result<()>) -> Result<Filter> {
    let building = "cannot build the seccomp filter";
    let mut filter = ScmpFilterContext::new(ScmpAction::Allow).context(building)?;
    if vets {
        git_filter::add_stops(&mut filter)?;
    }
    // 32-bit programs get the same rules from here on. Any other convention, such as x32, gets no call at all.
    if cfg!(target_arch = "x86_64") {
        filter.add_arch(ScmpArch::X86).context(building)?;
    }
    filter.set_act_badarch(ScmpAction::Errno(libc::ENOSYS)).context(building)?;
    // Every open passes the filter, and finds its way sooner through a tree than through a list.
    filter.set_ctl_optimize(BINARY_TREE).context(building)?;

    add_rules(&mut |name, errno, when| {
        ScmpSyscall::from_name(name)
            .and_then(|call| filter.add_rule_conditional(ScmpAction::Errno(errno), call, when).map(drop))
            .context(format_args!("cannot filter the system call {name}"))
    })?;
    Ok(Filter::compile(&filter).context(building)?.without_calls_from(FIRST_UNREVIEWED, REVIEWED))
}

/// Adds a rule: a call, its errno, and the conditions under which it fails.
type Refuse<'a> = dyn FnMut(&str, i32, &[ScmpArgCompare]) -> Result<()> + 'a;

fn is(argument: u32, value: i32) -> ScmpArgCompare {
    ScmpArgCompare::new(argument, ScmpCompareOp::Equal, value.cast_unsigned().into())
}

fn masked(argument: u32, mask: i32, value: i32) -> ScmpArgCompare {
    ScmpArgCompare::new(argument, ScmpCompareOp::MaskedEqual(mask.cast_unsigned().into()), value.cast_unsigned().into())
}

/// For `ioctl` and `fcntl`, whose command is their second argument. The kernel ignores its upper half.
fn command_is(command: u64) -> ScmpArgCompare {
    ScmpArgCompare::new(1, ScmpCompareOp::MaskedEqual(u32::MAX.into()), command)
}

/// Conditions of which one holds unless the argument is in `allowed`. A rule can test an argument only once.
/// The last also catches bits in the upper half, which the kernel would ignore.
fn none_of(argument: u32, allowed: &[i32]) -> impl Iterator<Item = ScmpArgCompare> {
    let most = allowed.iter().copied().max().unwrap_or_default();
    let above = ScmpArgCompare::new(argument, ScmpCompareOp::Greater, most.cast_unsigned().into());
    (0..most).filter(|value| !allowed.contains(value)).map(move |value| is(argument, value)).chain([above])
}

impl Unhooked {
    pub(crate) fn install(self) -> Result<()> {
        compile(Some(self), false)?.install().context(INSTALLING)
    }

    /// The flags of `openat2` are in memory, so it is another way to truncate. Programs fall back to `openat`. The thread
    /// that vets git's writes needs it, so this filter is for all the others.
    pub(crate) fn for_supervisor(self) -> Result<Option<Filter>> {
        (!self.holds_truncation).then(|| build(false, |refuse| refuse("openat2", libc::ENOSYS, &[]))).transpose()
    }

    fn close(self, refuse: &mut Refuse<'_>) -> Result<()> {
        FORBIDDEN_WITHOUT_HOOKS.iter().try_for_each(|name| refuse(name, libc::EPERM, &[]))?;
        close_user_namespaces(refuse)?;
        for command in [libc::TIOCSTI, libc::TIOCLINUX] {
            refuse("ioctl", libc::EPERM, &[command_is(command)])?;
        }
        // A limit on another process's CPU time would kill it, and Landlock does not take that for a signal.
        let given = |argument| ScmpArgCompare::new(argument, ScmpCompareOp::NotEqual, 0);
        refuse("prlimit64", libc::EPERM, &[given(0), given(2)])?;
        if !self.holds_truncation {
            close_truncation(refuse)?;
        }
        self.close_sockets(refuse)
    }

    fn close_sockets(self, refuse: &mut Refuse<'_>) -> Result<()> {
        /// The rest of a socket's type is flags.
        const TYPE_MASK: i32 = 0xf;
        // The 32-bit multiplexer keeps its arguments in memory, where a filter cannot read them.
        refuse("socketcall", libc::EACCES, &[])?;
        none_of(0, &[libc::AF_UNIX]).try_for_each(|family| refuse("socketpair", libc::EACCES, &[family]))?;
        let mut socket = |when: &[ScmpArgCompare]| refuse("socket", libc::EACCES, when);
        none_of(0, &[libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK])
            .try_for_each(|family| socket(&[family]))?;
        none_of(2, &[libc::NETLINK_ROUTE]).try_for_each(|protocol| socket(&[is(0, libc::AF_NETLINK), protocol]))?;
        for family in [is(0, libc::AF_INET), is(0, libc::AF_INET6)] {
            for number in 0..=TYPE_MASK {
                let kind = masked(1, TYPE_MASK, number);
                // Landlock's port rules pass over other protocols of the same type, such as MPTCP.
                let protocol = match number {
                    libc::SOCK_STREAM if self.tcp => libc::IPPROTO_TCP,
                    libc::SOCK_DGRAM if self.udp => libc::IPPROTO_UDP,
                    _ => {
                        socket(&[family, kind])?;
                        continue;
                    }
                };
                none_of(2, &[0, protocol]).try_for_each(|protocol| socket(&[family, kind, protocol]))?;
            }
        }
        // TCP Fast Open connects without connect().
        for (name, flags) in [("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)] {
            refuse(name, libc::EACCES, &[masked(flags, libc::MSG_FASTOPEN, libc::MSG_FASTOPEN)])?;
        }
        Ok(())
    }
}

fn close_user_namespaces(refuse: &mut Refuse<'_>) -> Result<()> {
    let asks_for_one = masked(0, libc::CLONE_NEWUSER, libc::CLONE_NEWUSER);
    ["clone", "unshare"].into_iter().try_for_each(|name| refuse(name, libc::EPERM, &[asks_for_one]))
}

/// Leaves only the ways to truncate that need a file to be opened for writing, which Landlock does see.
fn close_truncation(refuse: &mut Refuse<'_>) -> Result<()> {
    refuse("truncate", libc::EACCES, &[])?;
    refuse("truncate64", libc::EACCES, &[])?;
    for (name, flags) in [("open", 1), ("openat", 2)] {
        // With both bits of the mode set, a file is opened for neither reading nor writing.
        for mode in [libc::O_RDONLY, libc::O_ACCMODE] {
            refuse(name, libc::EACCES, &[masked(flags, libc::O_ACCMODE | libc::O_TRUNC, mode | libc::O_TRUNC)])?;
        }
    }
    Ok(())
}
