//! Detects when the services are idle. Under socket activation they then exit, so that no root process stays around.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crate::broker::Broker;
use crate::connections::OpenConnections;
use crate::control::ControlApi;

/// How often the broker checks whether it is idle.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const EXPORT_TIMEOUT: Duration = Duration::from_secs(1);

impl Broker {
    /// Returns the first reason for the services to keep running, except open connections to the human door.
    fn reason_to_stay(&self) -> Option<&'static str> {
        if !self.runs.is_empty() {
            Some("a run is live")
        } else if !self.triggers.is_empty() {
            Some("a trigger exists")
        } else if self.has_listeners {
            Some("a TCP listener is open")
        } else if self.policy_watch.names_programs.load(Ordering::Relaxed) {
            Some("programs outside runs are watched")
        } else if self.has_events_to_export() {
            Some("events wait to be exported")
        } else {
            None
        }
    }

    fn has_events_to_export(&self) -> bool {
        self.exporters.statuses().iter().any(|exporter| exporter.pending > 0)
    }

    /// Gives the exporters a moment before the broker exits. A collector would otherwise hear of a stop only at the
    /// next start, which may never come.
    pub(crate) async fn wait_for_exporters(&self) {
        let deadline = Instant::now() + EXPORT_TIMEOUT;
        while self.has_events_to_export() && Instant::now() < deadline {
            tokio::time::sleep(EXPORT_TIMEOUT / 100).await;
        }
    }

    /// Completes once the broker has been idle for `timeout`, and never if that is `None`. The human door then accepts
    /// no more connections, so a later caller waits in the socket's backlog until the services are started again.
    pub(crate) async fn wait_until_idle(&self, timeout: Option<Duration>) {
        let Some(timeout) = timeout else { return std::future::pending().await };
        while !self.connections.close_if_idle(self.reason_to_stay().is_some(), timeout) {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

impl ControlApi {
    pub fn open_connections(&self) -> OpenConnections {
        self.0.connections.clone()
    }
}
