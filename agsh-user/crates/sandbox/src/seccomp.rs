//! The seccomp filters, which refuse the calls that LSM hooks see poorly or not at all.

use agsh_base::error::{Context as _, Result};
use agsh_sys::notify::Listener;
use agsh_sys::seccomp::Filter;
use libseccomp::{ScmpAction, ScmpArch, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall};
use nix::errno::Errno;

use crate::git_filter;

/// libseccomp's optimization level that arranges the rules as a binary tree.
const BINARY_TREE: u32 = 2;
const INSTALL_FAILURE: &str = "cannot install the seccomp filter";

/// Calls that fail with `ENOSYS`, so that programs fall back to older ones.
const ABSENT: &[&str] = &[
    // `clone3` can start a child in another cgroup, and a filter cannot read its flags. libc falls back on `ENOSYS`
    // only.
    "clone3",
    // io_uring's kernel threads borrow credentials, and do operations that no filter sees.
    "io_uring_setup",
    "io_uring_enter",
    "io_uring_register",
    // The user's keyrings are shared with their processes outside the run.
    "add_key",
    "keyctl",
    "request_key",
];

/// Calls that fail with `EPERM`. Most need a capability that a run lacks anyway.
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
    // This opens a file by a handle, so there is no path to evaluate.
    "open_by_handle_at",
    // These watch other processes, read the kernel's log, or stall the kernel at a chosen point.
    "perf_event_open",
    "syslog",
    "userfaultfd",
];

/// Calls from this number on fail with `ENOSYS`, so that a new kernel brings no new way around the rules. They are
/// given by number because libseccomp may know none of them, and the numbers are the same for 32-bit programs. The
/// first is `open_tree_attr`, and `listns` and `fchroot` are among the rest.
const FIRST_UNREVIEWED: u32 = 467;
/// The later calls that are allowed, since they go through the hooks or are harmless: `file_getattr`, `file_setattr`
/// and `rseq_slice_yield`.
const REVIEWED: [u32; 3] = [468, 469, 471];
/// This `fcntl` is refused, because a delegation on a directory blocks every process outside the run that changes an
/// entry in it.
const F_SETDELEG: u64 = 1040;

/// Calls that seccomp refuses only in the Landlock tier. In the bpf tier hooks refuse them, which logs each attempt.
const FORBIDDEN_IN_LANDLOCK_TIER: &[&str] = &["bpf", "mount"];

/// The parameters of the Landlock tier's filter, which refuses what Landlock cannot control.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct LandlockSeccomp {
    /// Whether any rule grants TCP.
    pub tcp: bool,
    /// Whether any rule grants UDP.
    pub udp: bool,
    /// Whether this kernel's Landlock controls truncation, as it does from ABI 3.
    pub landlock_handles_truncation: bool,
}

/// The precompiled filters that are the same for every run.
pub struct Filters {
    plain: Filter,
    /// The plain filter, plus the rules that intercept git's writes. They are one filter, since a second would slow
    /// every open.
    intercepting: Filter,
    /// The Landlock tier's, for a run with no network and with TCP alone, on a kernel since 6.2.
    landlock: Vec<(LandlockSeccomp, Filter)>,
}

impl Filters {
    pub fn compile() -> Result<Self> {
        let usual = [false, true].map(|tcp| LandlockSeccomp { tcp, udp: false, landlock_handles_truncation: true });
        let landlock = usual.into_iter().map(|it| Ok((it, compile(Some(it), false)?))).collect::<Result<_>>()?;
        Ok(Self { plain: compile(None, false)?, intercepting: compile(None, true)?, landlock })
    }

    pub(super) fn install_for_landlock(&self, wanted: LandlockSeccomp) -> Result<()> {
        match self.landlock.iter().find(|(usual, _)| *usual == wanted) {
            Some((_, filter)) => filter.install(),
            None => compile(Some(wanted), false)?.install(),
        }
        .context(INSTALL_FAILURE)
    }

    /// Installs one of the filters. With `has_vetted`, returns the listener for git's intercepted calls, if the process
    /// can have one.
    pub(super) fn install(&self, has_vetted: bool) -> Result<Option<Listener>> {
        if has_vetted {
            match Listener::install(&self.intercepting) {
                // A process can have only one listener, and a container manager has taken it. Writes to vetted files
                // are then denied.
                Err(Errno::EBUSY) => {}
                result => return result.map(Some).context(INSTALL_FAILURE),
            }
        }
        self.plain.install().context(INSTALL_FAILURE)?;
        Ok(None)
    }
}

/// Installs a filter that refuses new user namespaces. The bpf tier needs it on a kernel where no hook denies them.
pub(crate) fn refuse_user_namespaces() -> Result<()> {
    build(false, restrict_user_namespaces)?.install().context(INSTALL_FAILURE)
}

/// Installs a filter under which a process that asks to become undumpable is told that it has. Otherwise the worker
/// could not read the commands that it starts.
pub(crate) fn keep_dumpable() -> Result<()> {
    let conditions = [masked(0, -1, libc::PR_SET_DUMPABLE), equals(1, 0)];
    build(false, |refuse| refuse("prctl", 0, &conditions))?.install().context(INSTALL_FAILURE)
}

fn compile(landlock: Option<LandlockSeccomp>, intercepts_git: bool) -> Result<Filter> {
    build(intercepts_git, |refuse| {
        for name in ABSENT {
            refuse(name, libc::ENOSYS, &[])?;
        }
        for name in FORBIDDEN {
            refuse(name, libc::EPERM, &[])?;
        }
        // `EINVAL` is what a kernel without delegations returns.
        for name in ["fcntl", "fcntl64"] {
            refuse(name, libc::EINVAL, &[command_is(F_SETDELEG)])?;
        }
        if let Some(landlock) = landlock {
            landlock.add_rules(refuse)?;
        }
        Ok(())
    })
}

fn build(intercepts_git: bool, add_rules: impl FnOnce(&mut Refuse<'_>) -> Result<()>) -> Result<Filter> {
    let failure = "cannot build the seccomp filter";
    let mut filter = ScmpFilterContext::new(ScmpAction::Allow).context(failure)?;
    if intercepts_git {
        git_filter::add_notify_rules(&mut filter)?;
    }
    // On x86-64 the rules that are added after this also apply to 32-bit programs. Under any other ABI, such as x32
    // or 32-bit Arm, every call fails.
    if cfg!(target_arch = "x86_64") {
        filter.add_arch(ScmpArch::X86).context(failure)?;
    }
    filter.set_act_badarch(ScmpAction::Errno(libc::ENOSYS)).context(failure)?;
    // Every open goes through the filter, and a tree of rules is quicker to search than a list.
    filter.set_ctl_optimize(BINARY_TREE).context(failure)?;

    add_rules(&mut |name, errno, conditions| {
        ScmpSyscall::from_name(name)
            .and_then(|call| filter.add_rule_conditional(ScmpAction::Errno(errno), call, conditions).map(drop))
            .context(format_args!("cannot filter the system call {name}"))
    })?;
    Ok(Filter::compile(&filter).context(failure)?.without_calls_from(FIRST_UNREVIEWED, REVIEWED))
}

/// A function that adds one rule. It takes a call's name, an errno, and the conditions under which the call fails.
type Refuse<'a> = dyn FnMut(&str, i32, &[ScmpArgCompare]) -> Result<()> + 'a;

fn equals(argument: u32, value: i32) -> ScmpArgCompare {
    ScmpArgCompare::new(argument, ScmpCompareOp::Equal, value.cast_unsigned().into())
}

fn masked(argument: u32, mask: i32, value: i32) -> ScmpArgCompare {
    ScmpArgCompare::new(argument, ScmpCompareOp::MaskedEqual(mask.cast_unsigned().into()), value.cast_unsigned().into())
}

/// Matches the command of `ioctl` or `fcntl`, which is their second argument. The kernel ignores its upper 32 bits, so
/// this does too.
fn command_is(command: u64) -> ScmpArgCompare {
    ScmpArgCompare::new(1, ScmpCompareOp::MaskedEqual(u32::MAX.into()), command)
}

/// Returns conditions of which one holds whenever the argument is not in `allowed`. Each needs a rule of its own, since
/// a rule can test an argument only once. The last also matches values with upper bits set, which the kernel would
/// ignore.
fn none_of(argument: u32, allowed: &[i32]) -> impl Iterator<Item = ScmpArgCompare> {
    let highest = allowed.iter().copied().max().unwrap_or_default();
    let above = ScmpArgCompare::new(argument, ScmpCompareOp::Greater, highest.cast_unsigned().into());
    (0..highest).filter(|value| !allowed.contains(value)).map(move |value| equals(argument, value)).chain([above])
}

impl LandlockSeccomp {
    /// Returns a filter that refuses `openat2`, if Landlock does not control truncation. seccomp cannot read that
    /// call's flags, so it would be another way to truncate, and programs fall back to `openat`. The thread that checks
    /// git's writes needs `openat2`, so this filter is for all other threads.
    pub(crate) fn supervisor_filter(self) -> Result<Option<Filter>> {
        if self.landlock_handles_truncation {
            return Ok(None);
        }
        build(false, |refuse| refuse("openat2", libc::ENOSYS, &[])).map(Some)
    }

    fn add_rules(self, refuse: &mut Refuse<'_>) -> Result<()> {
        for name in FORBIDDEN_IN_LANDLOCK_TIER {
            refuse(name, libc::EPERM, &[])?;
        }
        restrict_user_namespaces(refuse)?;
        // These two inject input into a terminal.
        for command in [libc::TIOCSTI, libc::TIOCLINUX] {
            refuse("ioctl", libc::EPERM, &[command_is(command)])?;
        }
        // Setting a limit on another process's CPU time would kill it, and Landlock does not count that as a signal.
        // The rule matches a call that has both a pid and a new limit.
        let is_nonzero = |argument| ScmpArgCompare::new(argument, ScmpCompareOp::NotEqual, 0);
        refuse("prlimit64", libc::EPERM, &[is_nonzero(0), is_nonzero(2)])?;
        if !self.landlock_handles_truncation {
            restrict_truncation(refuse)?;
        }
        self.restrict_sockets(refuse)
    }

    /// Allows only Unix sockets, `NETLINK_ROUTE`, and TCP and UDP where a rule grants them.
    fn restrict_sockets(self, refuse: &mut Refuse<'_>) -> Result<()> {
        /// The other bits of `socket`'s type argument are flags.
        const TYPE_MASK: i32 = 0xf;
        // The 32-bit multiplexer keeps its arguments in memory, where a filter cannot read them.
        refuse("socketcall", libc::EACCES, &[])?;
        for family in none_of(0, &[libc::AF_UNIX]) {
            refuse("socketpair", libc::EACCES, &[family])?;
        }
        let mut refuse_socket = |conditions: &[ScmpArgCompare]| refuse("socket", libc::EACCES, conditions);
        for family in none_of(0, &[libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK]) {
            refuse_socket(&[family])?;
        }
        for protocol in none_of(2, &[libc::NETLINK_ROUTE]) {
            refuse_socket(&[equals(0, libc::AF_NETLINK), protocol])?;
        }
        for family in [equals(0, libc::AF_INET), equals(0, libc::AF_INET6)] {
            for number in 0..=TYPE_MASK {
                let kind = masked(1, TYPE_MASK, number);
                // Landlock's port rules do not apply to other protocols of the same type, such as MPTCP.
                let protocol = match number {
                    libc::SOCK_STREAM if self.tcp => libc::IPPROTO_TCP,
                    libc::SOCK_DGRAM if self.udp => libc::IPPROTO_UDP,
                    _ => {
                        refuse_socket(&[family, kind])?;
                        continue;
                    }
                };
                for other in none_of(2, &[0, protocol]) {
                    refuse_socket(&[family, kind, other])?;
                }
            }
        }
        // TCP Fast Open connects without connect().
        for (name, flags) in [("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)] {
            refuse(name, libc::EACCES, &[masked(flags, libc::MSG_FASTOPEN, libc::MSG_FASTOPEN)])?;
        }
        Ok(())
    }
}

fn restrict_user_namespaces(refuse: &mut Refuse<'_>) -> Result<()> {
    let has_new_user = masked(0, libc::CLONE_NEWUSER, libc::CLONE_NEWUSER);
    for name in ["clone", "unshare"] {
        refuse(name, libc::EPERM, &[has_new_user])?;
    }
    Ok(())
}

/// Refuses every way to truncate a file without opening it for writing. Landlock does control such an open.
fn restrict_truncation(refuse: &mut Refuse<'_>) -> Result<()> {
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
