//! A process that stands between the worker and one command, and adopts the command's orphans. So all that the
//! command ever starts stays beneath it, and can be counted and ended, with no cgroup and no help from `/proc`.
//!
//! It is a fork of a process with threads that never executes a program, so nothing here may allocate or lock.
//! Its line carries the command's process id, and later an [`Exit`]. It takes signal numbers as orders, and
//! closes when no process is left.

use std::os::fd::{AsFd as _, AsRawFd as _, BorrowedFd};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::Id;
use nix::unistd::{Pid, getpgid, getpid, read, write};

use crate::process::{MAX_PID, exit_code, has_child, reap_any};

/// The command's exit code, and 1 if it has left other processes behind.
pub type Exit = [u8; 2];

/// How long a killed process gets to hand over its children, before the search goes on without them.
const DYING_MILLIS: u8 = 100;

struct Keeper<'a> {
    command: Pid,
    line: BorrowedFd<'a>,
    deaths: SignalFd,
}

/// Makes this process a keeper, before it forks the command. All signals are blocked, as in the worker.
pub(super) fn prepare() -> nix::Result<()> {
    nix::unistd::setsid()?;
    nix::sys::prctl::set_name(c"agsh-keeper")?;
    nix::sys::prctl::set_child_subreaper(true)
}

/// # Safety
///
/// It closes every other descriptor, so the caller must be a fork that only exits afterwards.
pub(super) unsafe fn keep(command: Pid, line: BorrowedFd<'_>) {
    let number = line.as_raw_fd();
    // SAFETY: the caller's promise. The line is never one of the first three descriptors.
    unsafe {
        libc::syscall(libc::SYS_close_range, 0, number - 1, 0);
        libc::syscall(libc::SYS_close_range, number + 1, libc::c_uint::MAX, 0);
    }
    let _ = write(line, &command.as_raw().to_ne_bytes());
    match SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), SfdFlags::SFD_NONBLOCK) {
        Ok(deaths) => Keeper { command, line, deaths }.serve(),
        Err(_) => drop(kill(command, Signal::SIGKILL)),
    }
}

impl Keeper<'_> {
    fn serve(&self) {
        while self.reap() {
            let mut fds = [self.line, self.deaths.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            if poll(&mut fds, PollTimeout::NONE).is_err() || fds[0].any() == Some(false) {
                continue;
            }
            let mut order = [0];
            let signal = read(self.line, &mut order).ok().and_then(|_| Signal::try_from(i32::from(order[0])).ok());
            match signal.filter(|&signal| signal != Signal::SIGKILL && has_child(Id::PGid(self.command))) {
                Some(signal) => drop(killpg(self.command, signal)),
                None => return self.end_all(),
            }
        }
    }

    /// Returns whether any child is left.
    fn reap(&self) -> bool {
        let _ = self.deaths.read_signal();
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
            let _ = write(self.line, &exit);
        }
        any_left
    }

    /// Tries every id from the command's upwards. Children mostly follow their parents in that order, so
    /// a tree is usually gone long before one round is.
    fn end_all(&self) {
        let first = self.command.as_raw();
        for child in (first..=MAX_PID).chain(1..first).cycle().map(Pid::from_raw) {
            if !has_child(Id::Pid(child)) {
                continue;
            }
            // The group goes at once, so that none of it sees the others die and starts them again.
            if let Some(group) = getpgid(Some(child)).ok().filter(|&group| group != getpid() && group.as_raw() > 1) {
                let _ = killpg(group, Signal::SIGKILL);
            }
            let _ = kill(child, Signal::SIGKILL);
            let mut deaths = [PollFd::new(self.deaths.as_fd(), PollFlags::POLLIN)];
            loop {
                if !self.reap() {
                    return;
                }
                if !has_child(Id::Pid(child)) || poll(&mut deaths, DYING_MILLIS) != Ok(1) {
                    break;
                }
            }
        }
    }
}
