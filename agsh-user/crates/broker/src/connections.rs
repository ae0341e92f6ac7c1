//! Counts the open connections to the human door's Unix socket, so that the broker exits only when there are none.

use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::{Duration, Instant};

use agsh_base::sync::lock;

/// Counts the connections to the human door's socket.
#[derive(Clone)]
pub struct OpenConnections(Arc<Mutex<Door>>);

struct Door {
    open: usize,
    last_busy: Instant,
    is_shut: bool,
}

/// One of them.
pub struct OpenConnection(OpenConnections);

impl Default for OpenConnections {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Door { open: 0, last_busy: Instant::now(), is_shut: false })))
    }
}

impl OpenConnections {
    /// Accepts and counts in one step, so that no caller is taken in by services that are about to exit.
    pub fn admit<T>(&self, accept: impl FnOnce() -> Poll<T>) -> Poll<(T, OpenConnection)> {
        let mut door = lock(&self.0);
        let accepted = if door.is_shut { Poll::Pending } else { accept() };
        door.open += usize::from(accepted.is_ready());
        accepted.map(|accepted| (accepted, OpenConnection(self.clone())))
    }

    pub(crate) fn note_work(&self) {
        lock(&self.0).last_busy = Instant::now();
    }

    /// Stops accepting connections, and returns true, if the broker has been idle for `idle_timeout`. It is not idle
    /// while `is_busy` is set or a connection is open.
    pub(crate) fn shut_if_idle(&self, is_busy: bool, idle_timeout: Duration) -> bool {
        let mut door = lock(&self.0);
        if is_busy || door.open > 0 {
            door.last_busy = Instant::now();
        } else if door.last_busy.elapsed() >= idle_timeout {
            door.is_shut = true;
            return true;
        }
        false
    }
}

impl Drop for OpenConnection {
    fn drop(&mut self) {
        let mut door = lock(&self.0.0);
        (door.open, door.last_busy) = (door.open - 1, Instant::now());
    }
}
