//! What passes between the thread that talks to the broker and the one that owns the terminal.

use std::os::fd::{AsFd as _, BorrowedFd};
use std::sync::{Arc, Mutex};

use agsh_base::sync::lock;
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::companion::Companion;

/// A pending request.
#[derive(Clone, PartialEq, Eq)]
pub struct Question {
    pub id: String,
    /// What an approval would grant, as lines of a manifest.
    pub rights: Vec<String>,
    /// The request as the run sent it, in JSON.
    pub manifest: String,
    /// The agent's own words.
    pub reason: String,
    /// Whether a connection or a command waits for the answer.
    pub is_held: bool,
    /// Whether an approval is for one command, and not for the whole run.
    pub is_for_a_command: bool,
    /// Whether a child or an engine asks, and not the run itself.
    pub is_of_descendant: bool,
    /// Why the last answer had no effect.
    pub problem: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Once,
    ForRun,
    No,
}

/// The pending requests, oldest first, with a descriptor that is readable when they have changed.
pub struct Questions {
    pending: Mutex<Vec<Question>>,
    changed: EventFd,
}

impl Questions {
    pub fn new() -> nix::Result<Arc<Self>> {
        let changed = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Arc::new(Self { pending: Mutex::default(), changed }))
    }

    pub fn set(&self, pending: Vec<Question>) {
        *lock(&self.pending) = pending;
        let _ = self.changed.write(1);
    }

    pub(crate) fn changed(&self) -> BorrowedFd<'_> {
        self.changed.as_fd()
    }

    /// Returns the requests, if they have changed since the last call.
    pub(crate) fn take(&self) -> Option<Vec<Question>> {
        self.changed.read().ok().map(|_| lock(&self.pending).clone())
    }
}

type Reply = Box<dyn Fn(String, Answer)>;

/// The broker counts a person as present for as long as this exists.
pub struct Attendance {
    pub questions: Arc<Questions>,
    /// Sends the answer to the request with this id.
    pub reply: Reply,
    pub thread: Companion,
}
