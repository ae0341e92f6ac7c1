//! When the services have nothing to do. Under socket activation they then exit, so that no root process idles.

use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::{Duration, Instant};

use agsh_base::sync::lock;

use crate::broker::Broker;
use crate::control::ControlApi;

/// How often the reasons to stay are looked at.
const TICK: Duration = Duration::from_millis(500);

impl Broker {
    /// Every reason for the services to stay is here, but for the callers at the human door.
    fn reason_to_stay(&self) -> Option<&'static str> {
        [
            (!lock(&self.runs).is_empty(), "a run is live"),
            (!self.triggers.is_empty(), "a trigger exists"),
            (self.has_listeners, "a TCP listener is open"),
            (self.exporters.statuses().iter().any(|exporter| exporter.pending > 0), "events wait to be exported"),
        ]
        .into_iter()
        .find_map(|(holds, reason)| holds.then_some(reason))
    }

    /// Finishes once there has been no reason to stay for `patience`. The human door is then shut, and a caller
    /// who comes later waits in the socket's queue for the next services.
    pub(super) async fn until_unneeded(&self, patience: Option<Duration>) {
        let Some(patience) = patience else { return std::future::pending().await };
        loop {
            {
                let (has_reason, mut visits) = (self.reason_to_stay().is_some(), lock(&self.visits.0));
                if has_reason || visits.open > 0 {
                    visits.last_busy = Instant::now();
                } else if visits.last_busy.elapsed() >= patience {
                    visits.is_shut = true;
                    return;
                }
            }
            tokio::time::sleep(TICK).await;
        }
    }
}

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

    pub(super) fn note_work(&self) {
        lock(&self.0).last_busy = Instant::now();
    }
}

impl Drop for OpenConnection {
    fn drop(&mut self) {
        let mut door = lock(&self.0.0);
        (door.open, door.last_busy) = (door.open - 1, Instant::now());
    }
}

impl ControlApi {
    pub fn visits(&self) -> OpenConnections {
        self.0.visits.clone()
    }
}
