//! Counts the open connections to the human door's Unix socket, so that the broker exits only when there are none.

use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::{Duration, Instant};

use agsh_base::sync::lock;

/// The shared count of open connections.
#[derive(Clone)]
pub struct OpenConnections(Arc<Mutex<State>>);

struct State {
    open: usize,
    last_busy: Instant,
    is_closed: bool,
}

/// Keeps one connection counted until it is dropped.
pub struct OpenConnection(OpenConnections);

impl Default for OpenConnections {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(State { open: 0, last_busy: Instant::now(), is_closed: false })))
    }
}

impl OpenConnections {
    /// Calls `accept` and counts the connection under one lock, so that a broker that is about to exit accepts none.
    pub fn accept_connection<T>(&self, accept: impl FnOnce() -> Poll<T>) -> Poll<(T, OpenConnection)> {
        let mut state = lock(&self.0);
        let accepted = if state.is_closed { Poll::Pending } else { accept() };
        if accepted.is_ready() {
            state.open += 1;
        }
        accepted.map(|accepted| (accepted, OpenConnection(self.clone())))
    }

    pub(crate) fn reset_idle_timer(&self) {
        lock(&self.0).last_busy = Instant::now();
    }

    /// Stops accepting connections, and returns true, if the broker has been idle for `idle_timeout`. It is not idle
    /// while `is_busy` is set or a connection is open.
    pub(crate) fn close_if_idle(&self, is_busy: bool, idle_timeout: Duration) -> bool {
        let mut state = lock(&self.0);
        if is_busy || state.open > 0 {
            state.last_busy = Instant::now();
        } else if state.last_busy.elapsed() >= idle_timeout {
            state.is_closed = true;
            return true;
        }
        false
    }
}

impl Drop for OpenConnection {
    fn drop(&mut self) {
        let mut state = lock(&self.0.0);
        state.open -= 1;
        state.last_busy = Instant::now();
    }
}
