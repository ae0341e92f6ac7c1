//! The broker's seccomp filter: a list of the system calls that it may make.

use agsh_base::error::{Context as _, Result};
use libseccomp::error::SeccompError;
use libseccomp::{ScmpAction, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall};

/// The calls that are allowed with any arguments, in groups. The C library loads the host's modules for users and host
/// names into this process, so each group also has the variants that agsh's own code never uses.
const ALLOWED: [&str; 9] = [
    // Memory.
    "brk madvise mlock mmap mprotect mremap msync munlock munmap",
    // Threads and signals.
    "exit exit_group futex get_robust_list membarrier prctl restart_syscall rseq rt_sigaction rt_sigprocmask \
     rt_sigreturn rt_sigtimedwait sched_getaffinity sched_yield set_robust_list set_tid_address sigaltstack tgkill",
    // Time, randomness, and facts about this process and host.
    "clock_getres clock_gettime clock_nanosleep getcwd getegid geteuid getgid getgroups getpid getppid getrandom \
     getresgid getresuid getrlimit getrusage gettid gettimeofday getuid nanosleep sysinfo time uname",
    // Descriptors, and waiting for them.
    "close close_range dup dup2 dup3 epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd2 fcntl pipe \
     pipe2 poll ppoll pselect6 select timerfd_create timerfd_settime",
    // Reading files. Landlock says which.
    "access faccessat faccessat2 fstat fstatfs getdents64 lseek lstat newfstatat open openat pread64 read readlink \
     readlinkat readv stat statfs statx",
    // Writing the stores and the exported files.
    "chmod fallocate fchmod fchmodat fdatasync flock fsync ftruncate mkdir mkdirat pwrite64 rename renameat renameat2 \
     rmdir unlink unlinkat write writev",
    // Sockets. The listeners come from the enforcer, so `listen` is not here. The resolver binds a netlink socket.
    "accept4 bind connect getpeername getsockname getsockopt recvfrom recvmmsg recvmsg sendmmsg sendmsg sendto \
     setsockopt shutdown socketpair",
    // Starting, confining and ending the process of a jq filter. Landlock lets the broker execute only itself.
    "arch_prctl execve kill landlock_add_rule landlock_create_ruleset landlock_restrict_self vfork wait4 waitid",
    // Noticing that a run's process has ended.
    "pidfd_open",
];
/// Local callers, the network, and the kernel's tables of routes and sockets.
const SOCKET_FAMILIES: [libc::c_int; 4] = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];
const IOCTLS: [libc::Ioctl; 6] =
    [libc::FIOCLEX, libc::FIONBIO, libc::FIONREAD, libc::SIOCGIFINDEX, libc::SIOCGIFNAME, libc::TCGETS];
const NEW_NAMESPACES: libc::c_int = libc::CLONE_NEWCGROUP
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWUTS;

/// Any other call fails with `ENOSYS`, at which the C library falls back on an older one. That is how it comes to use
/// `clone`, whose flags a filter can read, and not `clone3`. A call by another architecture's convention kills the
/// process.
pub(super) fn restrict() -> Result<()> {
    build().and_then(|filter| filter.load()).context("cannot confine the broker with seccomp")
}

fn build() -> Result<ScmpFilterContext, SeccompError> {
    const BINARY_TREE: u32 = 2;
    let mut filter = ScmpFilterContext::new(ScmpAction::Errno(libc::ENOSYS))?;
    filter.set_act_badarch(ScmpAction::KillProcess)?;
    filter.set_ctl_optimize(BINARY_TREE)?;
    let mut allow = |name: &str, conditions: &[ScmpArgCompare]| {
        filter.add_rule_conditional(ScmpAction::Allow, ScmpSyscall::from_name(name)?, conditions).map(drop)
    };
    let equals = |index, value| ScmpArgCompare::new(index, ScmpCompareOp::Equal, value);
    for name in ALLOWED.iter().flat_map(|group| group.split_whitespace()) {
        allow(name, &[])?;
    }
    for family in SOCKET_FAMILIES {
        allow("socket", &[equals(0, family.cast_unsigned().into())])?;
    }
    for request in IOCTLS {
        allow("ioctl", &[equals(1, request)])?;
    }
    let namespaces = ScmpCompareOp::MaskedEqual(NEW_NAMESPACES.cast_unsigned().into());
    allow("clone", &[ScmpArgCompare::new(0, namespaces, 0)])?;
    // Only the limits of the calling process.
    allow("prlimit64", &[equals(0, 0)])?;
    Ok(filter)
}
