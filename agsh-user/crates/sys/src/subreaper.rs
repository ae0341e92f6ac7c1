//! The subreaper is a process between the worker and one command, which adopts the command's orphans. So every process
//! that the command starts remains its descendant, and can be measured and killed without a cgroup or `/proc`.
//!
//! It is forked from a multi-threaded process and never calls exec, so nothing in this module may allocate or take a
//! lock.
//!
//! On its control socket it sends the command's pid, and later an [`Exit`]. It receives signal numbers, one byte each,
//! to deliver to the command. The socket closes when no descendant is left.

use std::os::fd::{AsFd as _, AsRawFd as _, BorrowedFd};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::Id;
use nix::unistd::{Pid, getpgid, getpid, read, write};

use crate::process::{MAX_PID, exit_code, has_child, reap_any};

/// The message that the command has exited: its exit code, and then 1 if some of its descendants still run, or else 0.
pub type Exit = [u8; 2];

/// How long to wait for a killed child to exit, which reparents its children here, before moving on to the next pid.
const EXIT_TIMEOUT_MILLIS: u8 = 100;

struct Subreaper<'a> {
    command: Pid,
    socket: BorrowedFd<'a>,
    sigchld: SignalFd,
}

/// Makes this process a subreaper, before it forks the command. It inherits the worker's mask, which blocks all
/// signals.
pub(super) fn prepare() -> nix::Result<()> {
    nix::unistd::setsid()?;
    nix::sys::prctl::set_name(c"agsh-subreaper")?;
    nix::sys::prctl::set_child_subreaper(true)
}

/// Runs the subreaper until it has no children left.
///
/// # Safety
///
/// This closes every fd but `socket`, including those that other values own. So the caller must be a forked child that
/// calls `_exit` afterwards without using or dropping them.
pub(super) unsafe fn run(command: Pid, socket: BorrowedFd<'_>) {
    let number = socket.as_raw_fd();
    // SAFETY: by this function's contract, no owner of the closed fds runs again. `socket` is never fd 0, 1 or 2, so
    // `number - 1` is not negative and `socket` stays open.
    unsafe {
        libc::syscall(libc::SYS_close_range, 0, number - 1, 0);
        libc::syscall(libc::SYS_close_range, number + 1, libc::c_uint::MAX, 0);
    }
    let _ = write(socket, &command.as_raw().to_ne_bytes());
    match SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), SfdFlags::SFD_NONBLOCK) {
        Ok(sigchld) => Subreaper { command, socket, sigchld }.serve(),
        Err(_) => {
            let _ = kill(command, Signal::SIGKILL);
        }
    }
}

impl Subreaper<'_> {
    fn serve(&self) {
        while self.reap() {
            let mut fds = [self.socket, self.sigchld.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            if poll(&mut fds, PollTimeout::NONE).is_err() || fds[0].any() == Some(false) {
                continue;
            }
            let mut request = [0];
            let signal =
                read(self.socket, &mut request).ok().and_then(|_| Signal::try_from(i32::from(request[0])).ok());
            match signal {
                Some(signal) if signal != Signal::SIGKILL && has_child(Id::PGid(self.command)) => {
                    let _ = killpg(self.command, signal);
                }
                // SIGKILL, a closed socket, or a signal for a process group that is gone ends the whole tree.
                _ => return self.kill_all(),
            }
        }
    }

    /// Reaps all children that have exited, and reports the command's exit. Returns whether any child is left.
    fn reap(&self) -> bool {
        let _ = self.sigchld.read_signal();
        let mut code = None;
        let any_left = loop {
            match reap_any() {
                Ok(Some((pid, status))) if pid == self.command => code = exit_code(status).or(code),
                Ok(Some(_)) => {}
                Ok(None) => break true,
                Err(_) => break false,
            }
        };
        if let Some(code) = code {
            let exit: Exit = [code, any_left.into()];
            let _ = write(self.socket, &exit);
        }
        any_left
    }

    /// Kills all descendants. Children are found by trying every pid, starting at the command's and wrapping around. A
    /// child usually has a higher pid than its parent, so the whole tree is usually gone well within one pass.
    fn kill_all(&self) {
        let first = self.command.as_raw();
        for child in (first..=MAX_PID).chain(1..first).cycle().map(Pid::from_raw) {
            if !has_child(Id::Pid(child)) {
                continue;
            }
            // The whole process group is killed at once, so that no member can see the others die and restart them.
            if let Some(group) = getpgid(Some(child)).ok().filter(|&group| group != getpid() && group.as_raw() > 1) {
                let _ = killpg(group, Signal::SIGKILL);
            }
            let _ = kill(child, Signal::SIGKILL);
            let mut sigchld = [PollFd::new(self.sigchld.as_fd(), PollFlags::POLLIN)];
            loop {
                if !self.reap() {
                    return;
                }
                if !has_child(Id::Pid(child)) || poll(&mut sigchld, EXIT_TIMEOUT_MILLIS) != Ok(1) {
                    break;
                }
            }
        }
    }
}
