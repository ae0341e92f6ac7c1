//! Starts a program clean: three descriptors, default signals, and nothing else of its parent's.
//!
//! `std::process::Command` cannot start a child in a cgroup, hides the id of a child that fails to
//! execute, and reaps it behind the back of a process that reaps for itself.

use std::ffi::{CStr, CString};
use std::io::Read as _;
use std::os::fd::{AsRawFd as _, BorrowedFd, RawFd};
use std::os::unix::fs::MetadataExt as _;

use nix::errno::Errno;
use nix::unistd::Pid;

use crate::subreaper;

/// Where a child goes.
#[derive(Clone, Copy)]
pub enum Place<'a> {
    /// A session of its own, with no terminal.
    Session,
    /// A process group of its own, in the foreground of this terminal if one is given.
    Group(Option<BorrowedFd<'a>>),
    /// A session of its own beneath a [`subreaper`](super::keeper), which has this line and is the caller's child.
    UnderSubreaper(BorrowedFd<'a>),
    /// This cgroup, a session of its own, and new mount, PID and IPC namespaces.
    Sandbox(BorrowedFd<'a>),
}

pub struct Spawn<'a> {
    pub program: &'a CStr,
    pub argv: &'a [CString],
    pub env: &'a [CString],
    /// None of them may be one of this process's own first three.
    pub stdio: [BorrowedFd<'a>; 3],
    pub cwd: &'a CStr,
    pub place: Place<'a>,
}

/// A child that the caller must reap, whether or not its program started.
pub struct Child {
    pub pid: Pid,
    report: std::io::PipeReader,
}

/// Why a child's program did not start.
#[derive(Clone, Copy, Debug)]
pub enum NotStarted {
    Prepare(Errno),
    Directory(Errno),
    Exec(Errno),
}

impl Child {
    /// Waits until the program has started or failed to.
    pub fn started(mut self) -> Result<(), NotStarted> {
        let mut report = [0; 2];
        if self.report.read_exact(&mut report).is_err() {
            return Ok(());
        }
        let errno = Errno::from_raw(report[1].into());
        Err(match report[0] {
            STEP_EXEC => NotStarted::Exec(errno),
            STEP_DIRECTORY => NotStarted::Directory(errno),
            _ => NotStarted::Prepare(errno),
        })
    }
}

const STEP_PREPARE: u8 = 0;
const STEP_DIRECTORY: u8 = 1;
const STEP_EXEC: u8 = 2;

impl Spawn<'_> {
    pub fn start(&self) -> std::io::Result<Child> {
        self.start_within(None)
    }

    /// The child also takes on the Landlock ruleset `domain`, if there is one.
    pub fn start_within(&self, domain: Option<BorrowedFd<'_>>) -> std::io::Result<Child> {
        let pointers = |strings: &[CString]| -> Vec<_> {
            strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
        };
        let (argv, env) = (pointers(self.argv), pointers(self.env));
        let (report, reporter) = std::io::pipe()?;
        // SAFETY: other threads may hold locks, so the child makes nothing but system calls, on memory
        // that was prepared above, and never returns.
        unsafe {
            let pid = match self.place {
                Place::Sandbox(cgroup) => clone3(into_sandbox(cgroup))?,
                _ => Errno::result(libc::fork())?,
            };
            if pid == 0 {
                let confined = self.fork_under_subreaper()
                    && domain.is_none_or(|domain| {
                        libc::syscall(libc::SYS_landlock_restrict_self, domain.as_raw_fd(), 0) == 0
                    });
                let step = if confined { self.become_program(&argv, &env) } else { STEP_PREPARE };
                let report = [step, u8::try_from(Errno::last_raw()).unwrap_or(u8::MAX)];
                libc::write(reporter.as_raw_fd(), report.as_ptr().cast(), report.len());
                libc::_exit(127);
            }
            Ok(Child { pid: Pid::from_raw(pid), report })
        }
    }

    /// If the place has a keeper, this fork becomes it, and the call returns in a further one or on failure.
    unsafe fn fork_under_subreaper(&self) -> bool {
        let Place::UnderSubreaper(line) = self.place else { return true };
        // SAFETY: this is a fork already, with one thread, and the keeper only exits afterwards.
        unsafe {
            match subreaper::prepare().map_or(-1, |()| libc::fork()) {
                command @ 1.. => {
                    subreaper::keep(Pid::from_raw(command), line);
                    libc::_exit(0)
                }
                forked => forked == 0,
            }
        }
    }

    /// Returns only on failure, with the step that failed and errno set.
    unsafe fn become_program(&self, argv: &[*const libc::c_char], env: &[*const libc::c_char]) -> u8 {
        // SAFETY: system calls on live descriptors and on strings that end in NUL. All zeros is an empty
        // signal set, and as an action it is the default one.
        unsafe {
            let placed = match self.place {
                Place::Session | Place::UnderSubreaper(_) | Place::Sandbox(_) => libc::setsid() >= 0,
                // The parent blocks SIGTTOU, which is what lets a background group take the terminal.
                Place::Group(terminal) => {
                    libc::setpgid(0, 0) == 0
                        && terminal.is_none_or(|terminal| libc::tcsetpgrp(terminal.as_raw_fd(), libc::getpid()) == 0)
                }
            };
            let zeros = [0_u64; 4];
            for signal in 1..=64 {
                libc::syscall(libc::SYS_rt_sigaction, signal, zeros.as_ptr(), 0, 8);
            }
            let prepared = placed
                && libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, zeros.as_ptr(), 0, 8) == 0
                && (0..).zip(self.stdio).all(|(slot, fd): (RawFd, _)| libc::dup2(fd.as_raw_fd(), slot) == slot)
                && libc::syscall(libc::SYS_close_range, 3, libc::c_uint::MAX, libc::CLOSE_RANGE_CLOEXEC) == 0;
            if !prepared {
                return STEP_PREPARE;
            }
            if libc::chdir(self.cwd.as_ptr()) != 0 {
                return STEP_DIRECTORY;
            }
            libc::execve(self.program.as_ptr(), argv.as_ptr(), env.as_ptr());
            STEP_EXEC
        }
    }
}

/// Forks a child of this process's parent, in a cgroup as [`Place::Sandbox`] has it if one is given. The child gets `None`.
/// A process with a second thread is refused.
pub fn fork_sibling(cgroup: Option<BorrowedFd<'_>>) -> std::io::Result<Option<Pid>> {
    ensure_single_thread()?;
    let mut arguments = cgroup.map_or_else(as_a_fork, into_sandbox);
    // The parent is then told of its end as it would be of this process's.
    arguments.flags |= u64::from(libc::CLONE_PARENT.cast_unsigned());
    arguments.exit_signal = 0;
    // The C library keeps each thread's id, and its own `fork` has the kernel renew that in the same way.
    // SAFETY: the call stores one address.
    if unsafe { libc::prctl(libc::PR_GET_TID_ADDRESS, &raw mut arguments.child_tid, 0, 0, 0) } == 0 {
        arguments.flags |= u64::from((libc::CLONE_CHILD_SETTID | libc::CLONE_CHILD_CLEARTID).cast_unsigned());
    }
    // SAFETY: there is no other thread, so no lock is held and the child may do anything.
    let pid = unsafe { if cgroup.is_some() { clone3(arguments) } else { clone(arguments) } }?;
    Ok((pid != 0).then(|| Pid::from_raw(pid)))
}

pub(super) fn ensure_single_thread() -> std::io::Result<()> {
    // The directory has two links of its own, and one for each thread.
    if std::fs::metadata("/proc/self/task")?.nlink() != 3 {
        return Err(std::io::Error::other("the process has more than one thread"));
    }
    Ok(())
}

fn as_a_fork() -> libc::clone_args {
    // SAFETY: zero is the default for every field.
    libc::clone_args { exit_signal: libc::SIGCHLD.cast_unsigned().into(), ..unsafe { std::mem::zeroed() } }
}

/// Forking straight into a cgroup is quicker than moving there, and leaves no moment outside it.
fn into_sandbox(cgroup: BorrowedFd<'_>) -> libc::clone_args {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    let namespaces = libc::CLONE_NEWNS | libc::CLONE_NEWPID | libc::CLONE_NEWIPC;
    let flags = CLONE_INTO_CGROUP | u64::from(namespaces.cast_unsigned());
    libc::clone_args { flags, cgroup: cgroup.as_raw_fd().cast_unsigned().into(), ..as_a_fork() }
}

/// # Safety
///
/// As for `fork`, and the C library does not learn of the new process.
unsafe fn clone3(arguments: libc::clone_args) -> nix::Result<libc::pid_t> {
    // SAFETY: the caller's promise.
    let pid = Errno::result(unsafe { libc::syscall(libc::SYS_clone3, &raw const arguments, size_of_val(&arguments)) })?;
    libc::pid_t::try_from(pid).map_err(|_| Errno::EOVERFLOW)
}

/// The older call, for a fork that needs no cgroup. Containers often refuse the newer one.
///
/// # Safety
///
/// As for [`clone3`].
unsafe fn clone(libc::clone_args { flags, child_tid, .. }: libc::clone_args) -> nix::Result<libc::pid_t> {
    // SAFETY: the caller's promise. Processors differ on which of the last two is the address, and ignore the other.
    let pid = Errno::result(unsafe { libc::syscall(libc::SYS_clone, flags, 0_u64, 0_u64, child_tid, child_tid) })?;
    libc::pid_t::try_from(pid).map_err(|_| Errno::EOVERFLOW)
}
