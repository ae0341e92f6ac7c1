//! Holds a program's connection to an undeclared host, while the person at the run's terminal is asked about it.

use std::sync::Arc;
use std::time::Duration;

use agsh_api::constants::PENDING;
use agsh_api::proto::CapabilityRequest;
use agsh_stores::request_status::{APPROVED, EXPIRED, REFUSED};
use serde_json::Value;

use crate::requests::decide::require_status;
use crate::requests::service::Requests;
use crate::run::Run;

/// The note of an approval that the person at the terminal gave once.
pub(crate) const ONCE_NOTE: &str = "once";
/// How long a connection is held. A program's own timeout is seldom longer.
pub(crate) const HOLD_TIMEOUT: Duration = Duration::from_mins(2);
/// How long a grant for one connection lasts once it is in force. The held programs need a moment to connect.
const ONCE_DURATION: Duration = Duration::from_secs(5);
/// How often a held connection checks that someone is still at the terminal.
const ATTENDANCE_INTERVAL: Duration = Duration::from_secs(1);

impl Requests {
    /// Asks for `manifest`, and returns whether the run has got it. Returns at once if nobody attends to the run.
    pub(crate) async fn hold(self: Arc<Self>, run: Arc<Run>, manifest: Value) -> bool {
        if run.requests.terminal.receiver_count() == 0 {
            return false;
        }
        // A task of its own, so that a client that gives up leaves no request half made.
        let asked = tokio::spawn(self.ask_once(Arc::clone(&run), manifest));
        let Ok(Some(id)) = asked.await else { return false };
        decision(&run, &id).await.is_some_and(|request| request.status == APPROVED)
    }

    /// Returns the id of the request for `manifest`, and makes it unless it is open or refused. A program often makes
    /// several lookups for one connection.
    async fn ask_once(self: Arc<Self>, run: Arc<Run>, manifest: Value) -> Option<String> {
        let mut held = run.requests.held.lock().await;
        let is_current = |id: &String| require_status(&run, id, &[PENDING, APPROVED, REFUSED]).is_ok();
        held.retain(|_, id| is_current(id));
        let key = manifest.to_string();
        if let Some(id) = held.get(&key) {
            return Some(id.clone());
        }
        let reason = "A program is waiting to connect.".into();
        let id = Arc::clone(&self)
            .ask(Arc::clone(&run), manifest.as_object()?.clone(), Vec::new(), reason, true)
            .await
            .ok()?
            .id;
        held.insert(key, id.clone());
        tokio::spawn(self.close_held(Arc::clone(&run), id.clone()));
        Some(id)
    }

    /// Ends a held request that nobody answers, or its grant if that was for one connection.
    async fn close_held(self: Arc<Self>, run: Arc<Run>, id: String) {
        let Some(request) = decision(&run, &id).await.filter(|request| request.held) else { return };
        if request.status == PENDING {
            let _guard = run.requests.write_lock.lock().await;
            if let Ok(request) = require_status(&run, &id, &[PENDING]) {
                let expired = CapabilityRequest { status: EXPIRED.into(), note: "nobody answered".into(), ..request };
                let _ = self.record_request(&run, expired).await;
            }
        } else if request.status == APPROVED && request.note == ONCE_NOTE {
            tokio::time::sleep(ONCE_DURATION).await;
            let _ = self.revoke(&run, &id, &request.decided_by).await;
        }
    }
}

/// Waits until the request is decided, nobody attends any more, or the time is up, and returns it as it is then.
async fn decision(run: &Run, id: &str) -> Option<CapabilityRequest> {
    let mut changes = run.requests.all.subscribe();
    let decided = async {
        while run.requests.terminal.receiver_count() > 0 && require_status(run, id, &[PENDING]).is_ok() {
            let _ = tokio::time::timeout(ATTENDANCE_INTERVAL, changes.changed()).await;
        }
    };
    let _ = tokio::time::timeout(HOLD_TIMEOUT, decided).await;
    run.request(id)
}
