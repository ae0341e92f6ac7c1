//! System calls that are made only to see whether a hook refuses them. None does harm if it goes through.

use std::ffi::CStr;
use std::os::fd::{AsRawFd as _, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};

use crate::{fd, spawn};

fn outcome(result: libc::c_long) -> nix::Result<()> {
    Errno::result(result).map(drop)
}

/// The right to fork, for a process that has one thread and starts no other.
pub struct Children(());

impl Children {
    /// It reads `/proc`, so it must be called before the process is confined.
    pub fn of_single_thread() -> std::io::Result<Self> {
        spawn::ensure_single_thread().map(Self)
    }

    /// Makes `attempt` in a child, so that nothing of it lasts. A child that a signal ends gives `ENOSYS`.
    pub fn attempt(&self, attempt: impl FnOnce() -> nix::Result<()>) -> nix::Result<nix::Result<()>> {
        // SAFETY: there is no other thread, so the child may do anything.
        match unsafe { fork() }? {
            ForkResult::Child => {
                let status = attempt().map_or_else(|errno| errno as i32, |()| 0);
                // SAFETY: it ends the child without running the parent's destructors.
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

/// nix has no way to ask for the family `AF_UNSPEC`.
pub fn unspecified_socket() -> nix::Result<OwnedFd> {
    // SAFETY: the call returns a new descriptor.
    unsafe { fd::owned(libc::syscall(libc::SYS_socket, libc::AF_UNSPEC, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0)) }
}

/// Sets a socket's IP options to none.
pub fn clear_ip_options(socket: BorrowedFd<'_>) -> nix::Result<()> {
    // SAFETY: the value has no bytes.
    outcome(unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_IP, libc::IP_OPTIONS, std::ptr::null(), 0) }.into())
}

/// Maps the first page of `file` with the protection `first`, changes that to `then`, and unmaps it again.
pub fn map(file: BorrowedFd<'_>, first: libc::c_int, then: libc::c_int) -> nix::Result<()> {
    // SAFETY: a new private mapping, which nothing uses before it is removed.
    unsafe {
        let page = Errno::result(libc::mmap(std::ptr::null_mut(), 1, first, libc::MAP_PRIVATE, file.as_raw_fd(), 0))?;
        let changed = outcome(libc::mprotect(page, 1, then).into());
        libc::munmap(page, 1);
        changed
    }
}

pub fn set_attribute(file: BorrowedFd<'_>, name: &CStr, value: &[u8]) -> nix::Result<()> {
    // SAFETY: the name ends in NUL, and the call is given the size of the value.
    outcome(unsafe { libc::fsetxattr(file.as_raw_fd(), name.as_ptr(), value.as_ptr().cast(), value.len(), 0) }.into())
}

pub fn get_attribute(file: BorrowedFd<'_>, name: &CStr) -> nix::Result<()> {
    // SAFETY: the name ends in NUL, and with no buffer the call only gives a size.
    Errno::result(unsafe { libc::fgetxattr(file.as_raw_fd(), name.as_ptr(), std::ptr::null_mut(), 0) }).map(drop)
}

pub fn remove_attribute(file: BorrowedFd<'_>, name: &CStr) -> nix::Result<()> {
    // SAFETY: the name ends in NUL.
    outcome(unsafe { libc::fremovexattr(file.as_raw_fd(), name.as_ptr()) }.into())
}

/// Clears a file's flags with `file_setattr(2)`.
pub fn clear_file_flags(path: &CStr) -> nix::Result<()> {
    const SYS_FILE_SETATTR: libc::c_long = 469;
    let attributes = [0_u64; 3];
    // SAFETY: the path ends in NUL, and the call is given the size of the attributes.
    outcome(unsafe {
        libc::syscall(SYS_FILE_SETATTR, libc::AT_FDCWD, path.as_ptr(), attributes.as_ptr(), size_of_val(&attributes), 0)
    })
}

/// Asks `file`, which is no terminal, to take a character as typed.
pub fn inject_input(file: BorrowedFd<'_>) -> nix::Result<()> {
    // SAFETY: the call is given no memory.
    outcome(unsafe { libc::ioctl(file.as_raw_fd(), libc::TIOCSTI, 0_usize) }.into())
}

/// The same as a 32-bit program would. On a kernel that takes no 32-bit calls it ends the process with a signal.
pub fn inject_input_as_32_bit(file: BorrowedFd<'_>) -> nix::Result<()> {
    const IOCTL: i32 = 54;
    let result: i32;
    // SAFETY: the call is given no memory. `rbx` cannot be an operand, so it is swapped in and out.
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

/// Asks where a process keeps its robust futexes, which takes the right to trace it.
pub fn inspect(process: Pid) -> nix::Result<()> {
    let (mut head, mut len) = (0_usize, 0_usize);
    // SAFETY: the call stores one word at each address.
    outcome(unsafe { libc::syscall(libc::SYS_get_robust_list, process.as_raw(), &raw mut head, &raw mut len) })
}

/// Asks the parent to trace this process.
pub fn be_traced() -> nix::Result<()> {
    // SAFETY: this request ignores its other arguments.
    outcome(unsafe { libc::ptrace(libc::PTRACE_TRACEME, 0, 0, 0) })
}

pub fn forbid_core_dumps(process: Pid) -> nix::Result<()> {
    let none = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the call reads one limit, and stores none.
    outcome(unsafe { libc::prlimit(process.as_raw(), libc::RLIMIT_CORE, &raw const none, std::ptr::null_mut()) }.into())
}

pub fn lower_priority(process: Pid) -> nix::Result<()> {
    // SAFETY: the call takes numbers.
    outcome(unsafe { libc::setpriority(libc::PRIO_PROCESS, process.as_raw().cast_unsigned(), 19) }.into())
}

pub fn lower_io_priority(process: Pid) -> nix::Result<()> {
    const WHO_PROCESS: libc::c_int = 1;
    const CLASS_IDLE: libc::c_int = 3 << 13;
    // SAFETY: the call takes numbers.
    outcome(unsafe { libc::syscall(libc::SYS_ioprio_set, WHO_PROCESS, process.as_raw(), CLASS_IDLE) })
}

/// Asks `bpf` for a map of no type. The command is one that every kernel has, since a kernel may read meaning into
/// the bits of any other before it asks the hook.
pub fn create_invalid_map() -> nix::Result<()> {
    const BPF_MAP_CREATE: libc::c_int = 0;
    // SAFETY: the call is given no memory.
    outcome(unsafe { libc::syscall(libc::SYS_bpf, BPF_MAP_CREATE, 0_usize, 0_usize, 0_usize, 0_usize) })
}
