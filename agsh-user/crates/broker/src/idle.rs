//! When the services have nothing to do. Under socket activation they then exit, so that no root process idles.

use std::time::Duration;

use crate::broker::Broker;
use crate::connections::OpenConnections;
use crate::control::ControlApi;

/// How often the reasons to stay are looked at.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

impl Broker {
    /// Every reason for the services to stay is here, but for the callers at the human door.
    fn reason_to_stay(&self) -> Option<&'static str> {
        if !self.runs.is_empty() {
            Some("a run is live")
        } else if !self.triggers.is_empty() {
            Some("a trigger exists")
        } else if self.has_listeners {
            Some("a TCP listener is open")
        } else if self.exporters.statuses().iter().any(|exporter| exporter.pending > 0) {
            Some("events wait to be exported")
        } else {
            None
        }
    }

    /// Finishes once there has been no reason to stay for `timeout`. The human door is then shut, and a caller
    /// who comes later waits in the socket's queue for the next services.
    pub(crate) async fn wait_until_idle(&self, timeout: Option<Duration>) {
        let Some(timeout) = timeout else { return std::future::pending().await };
        while !self.connections.close_if_idle(self.reason_to_stay().is_some(), timeout) {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

impl ControlApi {
    pub fn visits(&self) -> OpenConnections {
        self.0.connections.clone()
    }
}
