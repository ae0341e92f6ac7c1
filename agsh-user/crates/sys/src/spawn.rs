//! Starts a program in a clean state: with only stdin, stdout and stderr open, and with default signal handling.
//!
//! `std::process::Command` is not used because it cannot start a child in a cgroup, hides the pid of a child whose exec
//! fails, and reaps that child itself, which conflicts with a process that does its own reaping.

use std::ffi::{CStr, CString};
use std::io::Read as _;
use std::os::fd::{AsRawFd as _, BorrowedFd, RawFd};
use std::os::unix::fs::MetadataExt as _;

use nix::errno::Errno;
use nix::unistd::Pid;

use crate::subreaper;

/// The session, process group and namespaces in which a child starts.
#[derive(Clone, Copy)]
pub enum Place<'a> {
    /// A new session, with no controlling terminal.
    Session,
    /// A new process group, which becomes the foreground group of the terminal if one is given.
    Group(Option<BorrowedFd<'a>>),
    /// A new session under a [`subreaper`]. The subreaper is the direct child, and uses this socket as its control
    /// channel.
    UnderSubreaper(BorrowedFd<'a>),
    /// This cgroup, with a new session and new mount, PID and IPC namespaces.
    Sandbox(BorrowedFd<'a>),
}

pub struct Spawn<'a> {
    pub program: &'a CStr,
    pub argv: &'a [CString],
    pub env: &'a [CString],
    /// The child's stdin, stdout and stderr. None of them may be fd 0, 1 or 2, which `dup2` could overwrite first.
    pub stdio: [BorrowedFd<'a>; 3],
    pub cwd: &'a CStr,
    pub place: Place<'a>,
}

/// A child that the caller must reap, whether or not its program started.
pub struct Child {
    pub pid: Pid,
    report: std::io::PipeReader,
}

/// The step at which starting a program failed.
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
        self.start_in_domain(None, 0)
    }

    /// Starts the program. If `domain` is given, the child restricts itself with that Landlock ruleset before the exec.
    /// `tag` is passed to `execve` as a fourth argument, which only a seccomp listener sees.
    pub fn start_in_domain(&self, domain: Option<BorrowedFd<'_>>, tag: u64) -> std::io::Result<Child> {
        let pointers = |strings: &[CString]| -> Vec<_> {
            strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
        };
        let argv = pointers(self.argv);
        let env = pointers(self.env);
        let (report, reporter) = std::io::pipe()?;
        // SAFETY: other threads may hold locks at the fork, so the child only makes system calls, on memory that was
        // prepared above, and ends in `execve` or `_exit` without returning.
        unsafe {
            let pid = match self.place {
                Place::Sandbox(cgroup) => clone3(sandbox_args(cgroup))?,
                _ => Errno::result(libc::fork())?,
            };
            if pid == 0 {
                let confined = self.fork_under_subreaper()
                    && domain.is_none_or(|domain| {
                        libc::syscall(libc::SYS_landlock_restrict_self, domain.as_raw_fd(), 0) == 0
                    });
                let step = if confined { self.exec_program(&argv, &env, tag) } else { STEP_PREPARE };
                let report = [step, u8::try_from(Errno::last_raw()).unwrap_or(u8::MAX)];
                libc::write(reporter.as_raw_fd(), report.as_ptr().cast(), report.len());
                libc::_exit(127);
            }
            Ok(Child { pid: Pid::from_raw(pid), report })
        }
    }

    /// For [`Place::UnderSubreaper`], turns this process into the subreaper and forks again. Returns true in the
    /// process that must execute the program, and false on failure. It does not return in the subreaper.
    ///
    /// # Safety
    ///
    /// The caller must be a forked child that ends in `execve` or `_exit`.
    unsafe fn fork_under_subreaper(&self) -> bool {
        let Place::UnderSubreaper(socket) = self.place else { return true };
        // SAFETY: this process is a forked child with one thread, so it may fork again. The subreaper calls `_exit` as
        // soon as `run` returns, so the fds that `run` closes are never used or dropped.
        unsafe {
            match subreaper::prepare().map_or(-1, |()| libc::fork()) {
                command @ 1.. => {
                    subreaper::run(Pid::from_raw(command), socket);
                    libc::_exit(0)
                }
                forked => forked == 0,
            }
        }
    }

    /// Sets up the session, signals, fds and working directory, and executes the program. Returns only on failure, with
    /// the step that failed and with errno set.
    ///
    /// # Safety
    ///
    /// The caller must be a forked child that exits if this returns. `argv` and `env` must be null-terminated arrays of
    /// pointers to NUL-terminated strings.
    unsafe fn exec_program(&self, argv: &[*const libc::c_char], env: &[*const libc::c_char], tag: u64) -> u8 {
        // SAFETY: the fds are borrowed and so open, and every string is NUL-terminated. `zeros` is large enough both as
        // a kernel `sigaction`, where it means `SIG_DFL`, and as a signal set, where it is empty.
        unsafe {
            let placed = match self.place {
                Place::Session | Place::UnderSubreaper(_) | Place::Sandbox(_) => libc::setsid() >= 0,
                // A background group can take over the terminal only because SIGTTOU is blocked, as in the parent.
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
            libc::syscall(libc::SYS_execve, self.program.as_ptr(), argv.as_ptr(), env.as_ptr(), tag);
            STEP_EXEC
        }
    }
}

/// Forks a process that becomes a child of this process's parent. If `cgroup` is given, it starts in that cgroup and in
/// new mount, PID and IPC namespaces. Returns `None` in the new process. Fails if this process has more than one
/// thread.
pub fn fork_sibling(cgroup: Option<BorrowedFd<'_>>) -> std::io::Result<Option<Pid>> {
    ensure_single_thread()?;
    let mut arguments = cgroup.map_or_else(fork_args, sandbox_args);
    // With `CLONE_PARENT`, the new process gets the same exit signal as this one, and `exit_signal` must be zero.
    arguments.flags |= u64::from(libc::CLONE_PARENT.cast_unsigned());
    arguments.exit_signal = 0;
    // The C library caches each thread's id. Its own `fork` uses these same flags to have the kernel update the cache.
    // SAFETY: the kernel writes one 64-bit address, and `child_tid` is a live `u64`.
    if unsafe { libc::prctl(libc::PR_GET_TID_ADDRESS, &raw mut arguments.child_tid, 0, 0, 0) } == 0 {
        arguments.flags |= u64::from((libc::CLONE_CHILD_SETTID | libc::CLONE_CHILD_CLEARTID).cast_unsigned());
    }
    // SAFETY: the process has one thread, so the child inherits no held lock. The only address in `arguments` is the C
    // library's own location for the thread id, and the flags share no memory.
    let pid = unsafe { if cgroup.is_some() { clone3(arguments) } else { clone(arguments) } }?;
    Ok((pid != 0).then(|| Pid::from_raw(pid)))
}

pub(super) fn ensure_single_thread() -> std::io::Result<()> {
    // `/proc/self/task` has two links of its own, plus one for each thread.
    if std::fs::metadata("/proc/self/task")?.nlink() != 3 {
        return Err(std::io::Error::other("the process has more than one thread"));
    }
    Ok(())
}

fn fork_args() -> libc::clone_args {
    // SAFETY: `clone_args` holds only integers, so zero is valid, and it is the kernel's default for every field.
    libc::clone_args { exit_signal: libc::SIGCHLD.cast_unsigned().into(), ..unsafe { std::mem::zeroed() } }
}

/// Returns the arguments for forking into `cgroup` and new namespaces. That is faster than moving the child afterwards,
/// and the child never runs outside the cgroup.
fn sandbox_args(cgroup: BorrowedFd<'_>) -> libc::clone_args {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    let namespaces = libc::CLONE_NEWNS | libc::CLONE_NEWPID | libc::CLONE_NEWIPC;
    let flags = CLONE_INTO_CGROUP | u64::from(namespaces.cast_unsigned());
    libc::clone_args { flags, cgroup: cgroup.as_raw_fd().cast_unsigned().into(), ..fork_args() }
}

/// Forks with `clone3(2)`, and returns zero in the child.
///
/// # Safety
///
/// `arguments` must describe a fork that shares no memory, and each address in it must be valid. If the process has
/// other threads, the child may call only async-signal-safe functions. The C library's fork handlers do not run.
unsafe fn clone3(arguments: libc::clone_args) -> nix::Result<libc::pid_t> {
    // SAFETY: the size that is passed is that of `arguments`. By this function's contract, the child gets a copy of the
    // memory, so it can continue on the same stack.
    let pid = Errno::result(unsafe { libc::syscall(libc::SYS_clone3, &raw const arguments, size_of_val(&arguments)) })?;
    libc::pid_t::try_from(pid).map_err(|_| Errno::EOVERFLOW)
}

/// Forks with the older `clone(2)`, which cannot set a cgroup. Container runtimes often block `clone3`.
///
/// # Safety
///
/// The requirements are those of [`clone3`].
unsafe fn clone(libc::clone_args { flags, child_tid, .. }: libc::clone_args) -> nix::Result<libc::pid_t> {
    // SAFETY: by this function's contract, the child gets a copy of the memory, so it can continue on the same stack,
    // and `child_tid` is valid or unused. Architectures differ on which of the last two arguments is `child_tid`, and
    // the flags make the kernel ignore the other.
    let pid = Errno::result(unsafe { libc::syscall(libc::SYS_clone, flags, 0_u64, 0_u64, child_tid, child_tid) })?;
    libc::pid_t::try_from(pid).map_err(|_| Errno::EOVERFLOW)
}
