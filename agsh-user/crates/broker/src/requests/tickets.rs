//! Tells a run's worker which commands a person has approved.

use std::time::Duration;

use agsh_jobs::commands::Ticket;
use agsh_jobs::job::Job;
use agsh_policy::Grant;
use agsh_sys::clock;

use crate::run::Run;

/// The worker of a paused run does not answer.
const SEND_TIMEOUT: Duration = Duration::from_secs(5);

impl Run {
    /// Replaces the worker's tickets with those of the current grants. Returns the ids of the commands that it still
    /// holds.
    pub(crate) async fn send_tickets(&self) -> Option<Vec<u64>> {
        let _guard = self.requests.sending_tickets.lock().await;
        let ticket = |grant: Grant| Ticket {
            serial: grant.serial,
            until_nanos: grant.until_nanos,
            is_reusable: grant.until_nanos == u64::MAX && !grant.requested.has_rights(),
            argv: grant.requested.command,
        };
        let grants = self.grants_at(clock::since_boot_nanos()).into_iter();
        let job = Job::ApproveCommands(grants.filter(|grant| !grant.reaches(0)).map(ticket).collect());
        tokio::time::timeout(SEND_TIMEOUT, self.context.services.worker.ask(&job)).await.ok()?.ok()?.0.result.ok()
    }
}
