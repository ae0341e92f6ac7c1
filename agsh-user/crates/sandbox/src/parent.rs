//! Lets the worker of a child run see that its parent is ending.

use std::fs::File;
use std::os::fd::{AsFd as _, OwnedFd};
use std::time::Duration;

use agsh_ipc::ending::{Ending, Reason};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// How often a child that has lost its caller checks whether the parent is ending. If the caller was the parent's own
/// command, it exits a moment before the parent ends.
const MAX_POLLS: u32 = 20;
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// A child's handles on its parent. Watching the socket to the caller is not enough, since the caller can pass it on.
pub struct Parent {
    /// A pidfd of the parent's worker.
    pub worker: OwnedFd,
    /// The parent's ending file. It is written before any process of the parent is killed, including the child's
    /// caller.
    pub ending: File,
}

impl Parent {
    fn is_ending(&self) -> bool {
        self.ending.metadata().is_ok_and(|file| file.len() > 0)
            || poll(&mut [PollFd::new(self.worker.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
    }

    /// Returns the ending to record, given the one that the worker `noticed`. When the parent ends, the child's pipes
    /// and its socket to the caller close, and the child may notice one of those first. It then counts as killed.
    pub fn final_ending(&self, noticed: Ending) -> Ending {
        if noticed.reason == Reason::ClientGone {
            for _ in 0..MAX_POLLS {
                if self.is_ending() {
                    break;
                }
                std::thread::sleep(POLL_INTERVAL);
            }
        }
        if noticed.reason != Reason::WallTime && self.is_ending() {
            return Ending { reason: Reason::Killed, exit_code: None };
        }
        noticed
    }
}
