//! Records how a run ended, where the enforcer and the workers of the run's children can see it.

use std::fs::File;
use std::os::fd::{AsFd as _, OwnedFd};
use std::time::Duration;

use agsh_ipc::ending::{Ending, Reason};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// A caller that was its run's own command is gone a moment before that run ends. Its child waits this long to see.
const LOOKS_AT_THE_PARENT: u32 = 20;
const BETWEEN_LOOKS: Duration = Duration::from_millis(5);

/// A child's view of its parent. The line to the caller is not enough, since that can be passed on.
pub struct Parent {
    /// A pidfd.
    pub worker: OwnedFd,
    /// Written before any process of the parent is killed, the child's caller among them.
    pub ending: File,
}

impl Parent {
    fn is_ending(&self) -> bool {
        self.ending.metadata().is_ok_and(|file| file.len() > 0)
            || poll(&mut [PollFd::new(self.worker.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
    }

    /// The parent's end closes the child's pipes and its line to the caller, so the child may first notice any of those.
    pub fn explain(&self, noticed: Ending) -> Ending {
        if noticed.reason == Reason::ClientGone {
            for _ in 0..LOOKS_AT_THE_PARENT {
                if self.is_ending() {
                    break;
                }
                std::thread::sleep(BETWEEN_LOOKS);
            }
        }
        if noticed.reason != Reason::WallTime && self.is_ending() {
            return Ending { reason: Reason::Killed, exit_code: None };
        }
        noticed
    }
}
