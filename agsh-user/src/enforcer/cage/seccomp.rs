//! The system call filter, for what LSM hooks see poorly or not at all.

use libseccomp::{ScmpAction, ScmpArch, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall};

use crate::enforcer::messages::Tier;
use crate::error::{Doing as _, Result};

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

/// Refused by hooks in the bpf tier, where each attempt is then in the log.
const FORBIDDEN_WITHOUT_HOOKS: &[&str] = &["bpf", "mount"];

/// Applies to this thread, and to every thread and process that comes from it.
pub fn install(tier: Tier) -> Result<()> {
    let building = "build the seccomp filter";
    let mut filter = ScmpFilterContext::new(ScmpAction::Allow).doing(building)?;
    // 32-bit programs get the same rules. Any other convention, such as x32, gets no call at all.
    if cfg!(target_arch = "x86_64") {
        filter.add_arch(ScmpArch::X86).doing(building)?;
    }
    filter.set_act_badarch(ScmpAction::Errno(libc::ENOSYS)).doing(building)?;

    let mut refuse = |name: &str, errno, when: &[ScmpArgCompare]| {
        ScmpSyscall::from_name(name)
            .and_then(|call| filter.add_rule_conditional(ScmpAction::Errno(errno), call, when).map(drop))
            .doing(format_args!("filter the system call {name}"))
    };
    ABSENT.iter().try_for_each(|name| refuse(name, libc::ENOSYS, &[]))?;
    FORBIDDEN.iter().try_for_each(|name| refuse(name, libc::EPERM, &[]))?;
    if tier == Tier::Landlock {
        FORBIDDEN_WITHOUT_HOOKS.iter().try_for_each(|name| refuse(name, libc::EPERM, &[]))?;
        let new_user = libc::CLONE_NEWUSER.cast_unsigned().into();
        for name in ["clone", "unshare"] {
            refuse(name, libc::EPERM, &[ScmpArgCompare::new(0, ScmpCompareOp::MaskedEqual(new_user), new_user)])?;
        }
        // The kernel ignores the upper half of an ioctl's number.
        for command in [libc::TIOCSTI, libc::TIOCLINUX] {
            refuse(
                "ioctl",
                libc::EPERM,
                &[ScmpArgCompare::new(1, ScmpCompareOp::MaskedEqual(u32::MAX.into()), command)],
            )?;
        }
    }
    filter.load().doing("install the seccomp filter")
}
