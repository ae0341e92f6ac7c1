//! System calls for setting up a program that agsh starts, and for reaching its fds.

use std::ffi::CString;
use std::os::fd::{AsFd as _, AsRawFd as _, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt as _;
use std::os::unix::process::CommandExt as _;
use std::process::Command;
use std::sync::LazyLock;

use nix::sys::signal::SigSet;
use nix::unistd::{Gid, Uid, seteuid, setgroups, setresgid, setresuid, setsid};

use crate::fd;
use crate::process::PidFd;

/// Makes the child switch permanently to `uid` and `gid`, with no supplementary groups. This process's real user must
/// be root. Its effective user may be another, which `Command::uid` cannot handle.
pub fn drop_root(command: &mut Command, uid: Uid, gid: Gid) {
    let switch = move || {
        seteuid(Uid::from_raw(0))?;
        setgroups(&[])?;
        setresgid(gid, gid, gid)?;
        Ok(setresuid(uid, uid, uid)?)
    };
    // SAFETY: the closure only makes system calls and does not allocate, so it is safe between fork and exec.
    unsafe { command.pre_exec(switch) };
}

/// Makes the child start with no signal blocked. With `is_detached` it also gets a session of its own, and so has no
/// controlling terminal.
pub fn start_fresh(command: &mut Command, is_detached: bool) {
    let prepare = move || {
        if is_detached {
            setsid()?;
        }
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: the closure only makes system calls and does not allocate, so it is safe between fork and exec.
    unsafe { command.pre_exec(prepare) };
}

/// Returns the number with which, as its unused sixth argument, a worker's seccomp filter does not stop an `execveat`.
/// It is random, and a forked process keeps it. No run can read it, since none can read a worker's memory.
pub fn unwatched_exec() -> std::io::Result<u64> {
    static TAG: LazyLock<Option<u64>> = LazyLock::new(|| getrandom::u64().ok());
    TAG.ok_or_else(|| std::io::Error::other("the kernel gives no random number"))
}

/// Makes the child start its program with `execveat`, and with exactly the variables that `command` sets. A worker's
/// seccomp filter stops other execs, and the thread that answers would deadlock if it waited for such a child. Call
/// this last, since nothing that is set later takes effect.
pub fn use_execveat(command: &mut Command) -> std::io::Result<()> {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    let argv = words.map(|word| CString::new(word.as_bytes())).collect::<Result<Vec<_>, _>>()?;
    let variables =
        command.get_envs().filter_map(|(name, value)| Some([name.as_bytes(), b"=", value?.as_bytes()].concat()));
    let env = variables.map(CString::new).collect::<Result<Vec<_>, _>>()?;
    let addresses =
        |words: &[CString]| words.iter().map(|word| word.as_ptr().expose_provenance()).chain([0]).collect::<Vec<_>>();
    let lists = [addresses(&argv), addresses(&env)];
    let tag = unwatched_exec()?;
    let execute = move || {
        std::hint::black_box(&env);
        // SAFETY: both lists end with a null pointer, and point into `argv` and `env`, which this closure owns.
        unsafe {
            libc::syscall(
                libc::SYS_execveat,
                libc::AT_FDCWD,
                argv[0].as_ptr(),
                lists[0].as_ptr(),
                lists[1].as_ptr(),
                0,
                tag,
            )
        };
        Err(std::io::Error::last_os_error())
    };
    // SAFETY: the closure only makes a system call and does not allocate, so it is safe between fork and exec.
    unsafe { command.pre_exec(execute) };
    Ok(())
}

/// Duplicates the stderr of another process into this one.
pub fn standard_error(process: &PidFd) -> nix::Result<OwnedFd> {
    // SAFETY: `pidfd_getfd` takes no pointer, and on success returns a new fd that nothing else owns.
    unsafe { fd::owned(libc::syscall(libc::SYS_pidfd_getfd, process.as_fd().as_raw_fd(), libc::STDERR_FILENO, 0)) }
}

/// Duplicates `fd` to the lowest free number that is at least `lowest`.
pub fn duplicate_from(fd: BorrowedFd<'_>, lowest: RawFd) -> nix::Result<OwnedFd> {
    // SAFETY: `F_DUPFD_CLOEXEC` takes no pointer, and on success returns a new fd that nothing else owns.
    unsafe { fd::owned(libc::fcntl(fd.as_raw_fd(), libc::F_DUPFD_CLOEXEC, lowest).into()) }
}
