//! System calls that are made only to test whether a BPF hook denies them. Each is harmless if it succeeds.

use std::ffi::CStr;
use std::os::fd::{AsRawFd as _, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};

use crate::{fd, spawn};

fn outcome(result: libc::c_long) -> nix::Result<()> {
    Errno::result(result).map(drop)
}

/// Runs test calls in forked children. The process must have one thread, and must not start another while this exists.
pub struct ProbeForker(());

impl ProbeForker {
    /// Fails if the process has more than one thread. This reads `/proc`, so call it before the process is confined.
    pub fn of_single_thread() -> std::io::Result<Self> {
        spawn::ensure_single_thread().map(Self)
    }

    /// Runs `attempt` in a forked child, so that it cannot change this process. The inner result is the attempt's own,
    /// or `ENOSYS` if a signal killed the child.
    pub fn attempt(&self, attempt: impl FnOnce() -> nix::Result<()>) -> nix::Result<nix::Result<()>> {
        // SAFETY: the process has one thread, so the child inherits no held lock and may call any function.
        match unsafe { fork() }? {
            ForkResult::Child => {
                let status = attempt().map_or_else(|errno| errno as i32, |()| 0);
                // SAFETY: `_exit` has no preconditions. It skips the destructors and exit handlers, which belong to the
                // parent.
                unsafe { libc::_exit(status) }
            }
            ForkResult::Parent { child } => Ok(match waitpid(child, None)? {
                WaitStatus::Exited(_, 0) => Ok(()),
                WaitStatus::Exited(_, errno) => Err(Errno::from_raw(errno)),
                _ => Err(Errno::ENOSYS),
            }),
        }
    }
}

/// Requests a socket of the family `AF_UNSPEC`, which nix cannot express.
pub fn unspecified_socket() -> nix::Result<OwnedFd> {
    // SAFETY: `socket` takes no pointer, and on success returns a new fd that nothing else owns.
    unsafe { fd::owned(libc::syscall(libc::SYS_socket, libc::AF_UNSPEC, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0)) }
}

/// Sets a socket's `IP_OPTIONS` to an empty list.
pub fn clear_ip_options(socket: BorrowedFd<'_>) -> nix::Result<()> {
    // SAFETY: the length is zero, so the kernel does not read the null pointer.
    outcome(unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_IP, libc::IP_OPTIONS, std::ptr::null(), 0) }.into())
}

/// Maps the first page of `file` with the protection `first`, changes that to `then`, and unmaps it again.
pub fn map(file: BorrowedFd<'_>, first: libc::c_int, then: libc::c_int) -> nix::Result<()> {
    // SAFETY: the kernel chooses an unused address, so no existing memory is affected, and the page is never accessed.
    unsafe {
        let page = Errno::result(libc::mmap(std::ptr::null_mut(), 1, first, libc::MAP_PRIVATE, file.as_raw_fd(), 0))?;
        let changed = outcome(libc::mprotect(page, 1, then).into());
        libc::munmap(page, 1);
        changed
    }
}

pub fn set_attribute(file: BorrowedFd<'_>, name: &CStr, value: &[u8]) -> nix::Result<()> {
    // SAFETY: `name` is NUL-terminated, and the kernel reads only `value.len()` bytes of `value`.
    outcome(unsafe { libc::fsetxattr(file.as_raw_fd(), name.as_ptr(), value.as_ptr().cast(), value.len(), 0) }.into())
}

pub fn get_attribute(file: BorrowedFd<'_>, name: &CStr) -> nix::Result<()> {
    // SAFETY: `name` is NUL-terminated, and with a size of zero the kernel writes nothing.
    Errno::result(unsafe { libc::fgetxattr(file.as_raw_fd(), name.as_ptr(), std::ptr::null_mut(), 0) }).map(drop)
}

pub fn remove_attribute(file: BorrowedFd<'_>, name: &CStr) -> nix::Result<()> {
    // SAFETY: `name` is NUL-terminated, and is the only pointer that is passed.
    outcome(unsafe { libc::fremovexattr(file.as_raw_fd(), name.as_ptr()) }.into())
}

/// Clears a file's flags with `file_setattr(2)`.
pub fn clear_file_flags(path: &CStr) -> nix::Result<()> {
    const SYS_FILE_SETATTR: libc::c_long = 469;
    let attributes = [0_u64; 3];
    // SAFETY: `path` is NUL-terminated, and the size that is passed is that of `attributes`.
    outcome(unsafe {
        libc::syscall(SYS_FILE_SETATTR, libc::AT_FDCWD, path.as_ptr(), attributes.as_ptr(), size_of_val(&attributes), 0)
    })
}

/// Issues `TIOCSTI`, which injects a character as terminal input. `file` must not be a terminal.
pub fn inject_input(file: BorrowedFd<'_>) -> nix::Result<()> {
    // SAFETY: the only pointer argument is null, so the kernel accesses none of this process's memory.
    outcome(unsafe { libc::ioctl(file.as_raw_fd(), libc::TIOCSTI, 0_usize) }.into())
}

/// On arm64 only a 32-bit program can make a 32-bit system call, and the seccomp filter lets it make none.
#[cfg(target_arch = "aarch64")]
pub fn inject_input_as_32_bit(_: BorrowedFd<'_>) -> nix::Result<()> {
    Err(Errno::ENOSYS)
}

/// Like [`inject_input`], but through the 32-bit system call ABI. A kernel without that ABI kills the process.
#[cfg(target_arch = "x86_64")]
pub fn inject_input_as_32_bit(file: BorrowedFd<'_>) -> nix::Result<()> {
    const IOCTL: i32 = 54;
    let result: i32;
    // SAFETY: the argument is a null pointer, so the kernel accesses none of our memory. `rbx` cannot be an operand, so
    // it is swapped in and restored. The registers that the kernel may clobber are declared as outputs.
    unsafe {
        std::arch::asm!(
            "xchg {file}, rbx",
            "int 0x80",
            "xchg {file}, rbx",
            file = inout(reg) i64::from(file.as_raw_fd()) => _,
            inout("eax") IOCTL => result,
            in("rcx") libc::TIOCSTI,
            in("rdx") 0_usize,
            out("r8") _, out("r9") _, out("r10") _, out("r11") _,
        );
    }
    if result < 0 { Err(Errno::from_raw(-result)) } else { Ok(()) }
}

/// Calls `get_robust_list` on `process`, which needs permission to ptrace it.
pub fn inspect(process: Pid) -> nix::Result<()> {
    let mut head = 0_usize;
    let mut len = 0_usize;
    // SAFETY: the kernel writes one word through each pointer, and both point to a live `usize`.
    outcome(unsafe { libc::syscall(libc::SYS_get_robust_list, process.as_raw(), &raw mut head, &raw mut len) })
}

/// Asks the parent to trace this process.
pub fn be_traced() -> nix::Result<()> {
    // SAFETY: `PTRACE_TRACEME` ignores its other arguments, so no memory is accessed.
    outcome(unsafe { libc::ptrace(libc::PTRACE_TRACEME, 0, 0, 0) })
}

pub fn forbid_core_dumps(process: Pid) -> nix::Result<()> {
    let none = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the kernel reads one `rlimit` from `none`, and writes nothing because the pointer for the old limit is
    // null.
    outcome(unsafe { libc::prlimit(process.as_raw(), libc::RLIMIT_CORE, &raw const none, std::ptr::null_mut()) }.into())
}

pub fn lower_priority(process: Pid) -> nix::Result<()> {
    // SAFETY: all arguments are integers, so no memory is accessed.
    outcome(unsafe { libc::setpriority(libc::PRIO_PROCESS, process.as_raw().cast_unsigned(), 19) }.into())
}

pub fn lower_io_priority(process: Pid) -> nix::Result<()> {
    const WHO_PROCESS: libc::c_int = 1;
    const CLASS_IDLE: libc::c_int = 3 << 13;
    // SAFETY: all arguments are integers, so no memory is accessed.
    outcome(unsafe { libc::syscall(libc::SYS_ioprio_set, WHO_PROCESS, process.as_raw(), CLASS_IDLE) })
}

/// Calls `BPF_MAP_CREATE` with empty attributes, which cannot succeed. It uses a command that every kernel has, because
/// a kernel may interpret the bits of an unknown command before it calls the hook.
pub fn create_invalid_map() -> nix::Result<()> {
    const BPF_MAP_CREATE: libc::c_int = 0;
    // SAFETY: the only pointer argument is null, so the kernel accesses none of this process's memory.
    outcome(unsafe { libc::syscall(libc::SYS_bpf, BPF_MAP_CREATE, 0_usize, 0_usize, 0_usize, 0_usize) })
}
