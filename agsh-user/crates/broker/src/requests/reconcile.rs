//! Keeps a run's requests, its evaluator and the log in step with the grants that the enforcer has in force.

use std::sync::Arc;
use std::time::Duration;

use agsh_api::constants::{END_OF_RUN, PENDING};
use agsh_api::proto::event::Kind;
use agsh_api::proto::{self, CapabilityRequest, Event};
use agsh_audit::Error;
use agsh_stores::request_status::{APPROVED, EXPIRED, REVOKED, closed, is_open};
use agsh_sys::clock;

use crate::requests::history::{LatestStates, MAX_KEPT};
use crate::requests::service::Requests;
use crate::run::Run;

/// The longest sleep while a grant is in force. A timer stops while the machine is suspended, but a grant's time runs
/// on.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
pub(crate) const NANOS_PER_SECOND: u64 = 1_000_000_000;

/// Converts a time on the boot clock to the wall-clock time that the log uses.
pub(crate) fn to_unix_nano(since_boot: u64) -> i64 {
    if since_boot == u64::MAX {
        return END_OF_RUN;
    }
    clock::now_unix_nano().saturating_add(
        since_boot.min(i64::MAX.cast_unsigned()).cast_signed() - clock::since_boot_nanos().cast_signed(),
    )
}

impl Run {
    pub(crate) fn request(&self, id: &str) -> Option<CapabilityRequest> {
        self.requests.all.borrow().iter().find(|request| request.id == id).cloned()
    }

    pub(crate) fn blank_request(&self, id: String) -> CapabilityRequest {
        let record = self.record();
        let run_id = record.id.to_string();
        let user = record.user.clone();
        CapabilityRequest {
            id,
            run_id,
            uid: record.uid,
            user,
            status: PENDING.into(),
            parent_run_id: record.parent_id().map(|parent| parent.to_string()).unwrap_or_default(),
            requested_unix_nano: clock::now_unix_nano(),
            ..CapabilityRequest::default()
        }
    }

    pub(crate) fn request_event(&self, request: &CapabilityRequest) -> Event {
        // An expiry is logged with its real time, since it may have happened while no broker was running.
        let time_unix_nano =
            if request.status == EXPIRED { request.until_unix_nano.min(clock::now_unix_nano()) } else { 0 };
        Event {
            time_unix_nano,
            ..self.event(Kind::RequestChanged(proto::RequestChanged { request: Some(request.clone()) }))
        }
    }

    /// Stores a request's new state in memory, and evicts the oldest closed request if there are too many.
    pub(crate) fn remember(&self, request: CapabilityRequest) {
        self.requests.all.send_modify(|all| {
            match all.iter_mut().find(|known| known.id == request.id) {
                Some(known) => *known = request,
                None => all.push(request),
            }
            if all.len() > MAX_KEPT
                && let Some(oldest) = all.iter().position(|request| !is_open(request))
            {
                all.remove(oldest);
            }
        });
        self.requests.terminal.send_replace(());
    }

    /// Returns the new state of each request whose logged state disagrees with the grants and the current time.
    fn outdated(&self) -> Vec<CapabilityRequest> {
        let now = clock::since_boot_nanos();
        let grants = self.requests.grants.borrow().clone();
        let mut changed = Vec::new();
        for mut request in self.requests.all.borrow().iter().filter(|request| request.status == APPROVED).cloned() {
            let grant = grants.iter().find(|grant| grant.id == request.id);
            let until = grant.map_or(request.until_unix_nano, |grant| to_unix_nano(grant.until_nanos));
            request.status = match grant {
                Some(grant) if grant.revoked => REVOKED,
                Some(grant) if !grant.holds_at(now) => EXPIRED,
                // The parent's own grant has been cut short, and this one with it.
                Some(grant)
                    if grant.from_parent
                        && until < request.until_unix_nano.saturating_sub_unsigned(NANOS_PER_SECOND) =>
                {
                    APPROVED
                }
                Some(_) => continue,
                None if until <= clock::now_unix_nano() => EXPIRED,
                // The services stopped between logging the approval and applying it.
                None => PENDING,
            }
            .into();
            request.until_unix_nano = if request.status == PENDING { 0 } else { until };
            changed.push(request);
        }
        for grant in &grants {
            let status = APPROVED.into();
            let until_unix_nano = to_unix_nano(grant.until_nanos);
            changed.extend(match self.request(&grant.id) {
                // A broker died while the enforcer was applying the approval.
                Some(request) if request.status != APPROVED && grant.holds_at(now) => {
                    Some(CapabilityRequest { status, until_unix_nano, ..request })
                }
                None if grant.id == self.record().id.to_string() => Some(CapabilityRequest {
                    status,
                    reason: "its manifest rests on a grant of its parent's".into(),
                    rights: grant.requested.rights(&self.record().sealed),
                    decided_by: self.record().parent_id().map(|parent| format!("run {parent}")).unwrap_or_default(),
                    until_unix_nano,
                    ..self.blank_request(grant.id.clone())
                }),
                _ => None,
            });
        }
        changed
    }

    /// Restores the `states` that an earlier broker logged, which come newest first. Returns the events that bring the
    /// log up to date.
    pub(crate) fn resume_requests(&self, states: impl Iterator<Item = CapabilityRequest>) -> Vec<Event> {
        self.requests.all.send_replace(LatestStates::of(states, &self.record().grants));
        self.set_grants(self.record().grants.clone());
        self.remember_all(self.outdated())
    }

    /// Stores each request's new state in memory, and returns the events for them.
    fn remember_all(&self, requests: Vec<CapabilityRequest>) -> Vec<Event> {
        let mut events = Vec::new();
        for request in requests {
            events.push(self.request_event(&request));
            self.remember(request);
        }
        events
    }

    /// Closes the open requests of a run that has ended, and returns the events for that.
    pub(crate) fn close_requests(&self) -> Vec<Event> {
        let open: Vec<_> = self.requests.all.borrow().iter().filter(|request| is_open(request)).cloned().collect();
        self.requests.grants.send_replace(Vec::new());
        self.remember_all(open.into_iter().map(closed).collect())
    }
}

impl Requests {
    /// Logs a request's new state and then stores it in memory, so that a change takes effect only once it is logged.
    pub(crate) async fn record_request(
        &self,
        run: &Run,
        request: CapabilityRequest,
    ) -> Result<CapabilityRequest, Error> {
        self.log.append(vec![run.request_event(&request)]).await?;
        run.remember(request.clone());
        Ok(request)
    }

    /// Logs the new state of each outdated request. The caller must hold the run's `write_lock`.
    pub(crate) async fn reconcile(&self, run: &Run) -> Result<(), Error> {
        for request in run.outdated() {
            self.record_request(run, request).await?;
        }
        Ok(())
    }

    /// Spawns a task that updates the run's evaluator and the log as its grants expire, until the run ends. The kernel
    /// expires grants on its own.
    pub(crate) fn track_grants(self: &Arc<Self>, run: &Arc<Run>) {
        let requests = Arc::clone(self);
        let run = Arc::clone(run);
        tokio::spawn(async move {
            let mut grants = run.requests.grants.subscribe();
            let mut ended = run.ended.subscribe();
            loop {
                let now = clock::since_boot_nanos();
                let expiry = run.grants_at(now).iter().map(|grant| grant.until_nanos).min();
                let next = expiry.filter(|&until| until != u64::MAX).map(|until| Duration::from_nanos(until - now));
                run.apply_grants();
                // This does not wait for the lock, since a decision in progress must not delay the expiry of a grant.
                let is_settled = match run.requests.write_lock.try_lock() {
                    Ok(_guard) => requests.reconcile(&run).await.is_ok(),
                    Err(_) => false,
                };
                let pause = match next {
                    Some(next) => Some(next.min(POLL_INTERVAL)),
                    None if is_settled => None,
                    None => Some(POLL_INTERVAL),
                };
                tokio::select! {
                    _ = ended.wait_for(|&ended| ended) => return,
                    _ = grants.changed() => {}
                    () = tokio::time::sleep(pause.unwrap_or_default()), if pause.is_some() => {}
                }
            }
        });
    }
}
