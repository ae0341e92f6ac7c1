//! The control API's methods for listing, approving, refusing and revoking requests.

use std::sync::Arc;
use std::time::Duration;

use agsh_api::constants::PENDING;
use agsh_api::proto::event::Kind;
use agsh_api::proto::{
    ApproveRequest, CapabilityRequest, ListRequestsRequest, RefuseRequest, RequestChanged, RevokeRequest,
};
use agsh_audit::Filter;
use agsh_ipc::run::RunId;
use agsh_stores::request_status::{APPROVED, REFUSED, REVOKED, is_open};
use agsh_stores::standing::StandingApproval;
use agsh_sys::clock;
use tokio::time::{Instant, timeout_at};

use crate::control::{ControlApi, run_to_completion};
use crate::error::ControlError;
use crate::log_entry::user_event;
use crate::principal::{Principal, Scope};
use crate::requests::decide::{Approval, check_note, duration, not_found, require_status};
use crate::requests::history::from_log;
use crate::requests::reconcile::NANOS_PER_SECOND;
use crate::run::Run;

const MAX_STANDING_SECONDS: u64 = 366 * 86_400;
/// How long a listing waits for decisions in progress. A run that keeps causing them must not hold up the approvers.
const DECISION_WAIT_TIMEOUT: Duration = Duration::from_secs(2);

impl ControlApi {
    /// Lists the requests that are pending, in force or standing, oldest first. `all` adds the latest of any status.
    pub async fn requests(
        &self,
        principal: &Principal,
        wanted: ListRequestsRequest,
    ) -> Result<Vec<CapabilityRequest>, ControlError> {
        principal.require_scope(Scope::RequestsRead)?;
        let mut all = Vec::new();
        let deadline = Instant::now() + DECISION_WAIT_TIMEOUT;
        for run in self.0.runs.live().iter().filter(|run| principal.sees_requests_of(run.record().uid)) {
            // A decision reaches the log before memory. Waiting for the lock ensures that a caller who has seen it in
            // the log finds it in this list too.
            let _guard = timeout_at(deadline, run.requests.write_lock.lock()).await;
            all.extend(run.requests.all.borrow().iter().cloned());
        }
        let standing = self.0.requests.standing.list()?;
        let mut more: Vec<_> = standing.iter().map(StandingApproval::describe).collect();
        if wanted.all {
            let filter = Filter {
                uid: (!principal.approves && !principal.reads_all).then_some(principal.uid),
                ..Filter::default()
            };
            more.extend(self.0.readers.read(principal.uid, move |log| from_log(log, filter)).await?);
        }
        for request in more {
            if all.iter().all(|known| known.id != request.id) {
                all.push(request);
            }
        }
        all.retain(|request| {
            principal.sees_requests_of(request.uid)
                && (wanted.all || is_open(request) || standing.iter().any(|approval| approval.id == request.id))
        });
        all.sort_by_key(|request| request.requested_unix_nano);
        Ok(all)
    }

    /// Approves a pending request, or one that was refused earlier.
    pub async fn approve(
        &self,
        principal: &Principal,
        input: ApproveRequest,
    ) -> Result<CapabilityRequest, ControlError> {
        principal.require_approver()?;
        if input.standing_seconds > MAX_STANDING_SECONDS {
            return Err(ControlError::Invalid("an approval stands for a year at most".into()));
        }
        let requests = Arc::clone(&self.0.requests);
        let run = requests.requesting_run(&input.id, |_| true)?;
        let duration = duration(input.seconds)?;
        let standing_until_unix_nano = if input.standing_seconds == 0 {
            0
        } else {
            clock::now_unix_nano().saturating_add_unsigned(input.standing_seconds * NANOS_PER_SECOND)
        };
        let approval = Approval {
            by: principal.name.clone(),
            note: check_note(input.note)?,
            duration,
            standing_until_unix_nano,
            from_parent: false,
        };
        run_to_completion(async move {
            let _guard = run.requests.write_lock.lock().await;
            let mut request = require_status(&run, &input.id, &[PENDING, REFUSED])?;
            if !input.command.is_empty() {
                request = tokio::task::block_in_place(|| requests.for_command(&run, request, input.command))?;
            }
            if standing_until_unix_nano != 0 {
                requests.standing.check_room()?;
            }
            let approved = requests.grant(&run, request, approval).await?;
            if standing_until_unix_nano != 0 {
                requests.standing.add(StandingApproval::of(
                    &approved,
                    &requests.runs.manifest_chain(&run),
                    duration,
                ))?;
            }
            Ok(approved)
        })
        .await
    }

    pub async fn refuse(&self, principal: &Principal, input: RefuseRequest) -> Result<CapabilityRequest, ControlError> {
        principal.require_approver()?;
        let requests = Arc::clone(&self.0.requests);
        let run = requests.requesting_run(&input.id, |_| true)?;
        let by = principal.name.clone();
        run_to_completion(async move { requests.refuse(&run, &input.id, by, input.note).await }).await
    }

    /// Declines a request on behalf of the principal whose chat `run` serves. Whatever was decided meanwhile, the run
    /// does not hold the rights afterwards. Ending the grant needs no scope, since that principal can end the whole run
    /// by disconnecting.
    pub async fn decline(
        &self,
        principal: &Principal,
        run: RunId,
        id: &str,
    ) -> Result<CapabilityRequest, ControlError> {
        let run = self.0.requests.requesting_run(id, |requester| requester.record().id == run)?;
        let requests = Arc::clone(&self.0.requests);
        let principal = principal.clone();
        let id = id.to_owned();
        run_to_completion(async move {
            let _guard = run.requests.write_lock.lock().await;
            requests.reconcile(&run).await?;
            let request = run.request(&id).ok_or_else(|| not_found(&id))?;
            match request.status.as_str() {
                APPROVED => {
                    requests
                        .end_grant(&run, CapabilityRequest { note: String::new(), ..request }, &principal.name)
                        .await
                }
                PENDING if principal.require_approver().is_ok() => {
                    let refused = CapabilityRequest { status: REFUSED.into(), decided_by: principal.name, ..request };
                    Ok(requests.record_request(&run, refused).await?)
                }
                _ => Ok(request),
            }
        })
        .await
    }

    /// Revokes a grant or a standing approval. The run's own user may do so too, since it only takes rights away.
    /// Revoking a standing approval also revokes all grants that were made under it.
    pub async fn revoke(&self, principal: &Principal, input: RevokeRequest) -> Result<CapabilityRequest, ControlError> {
        principal.require_scope(Scope::RequestsDecide)?;
        let control = self.clone();
        let principal = principal.clone();
        run_to_completion(async move {
            let requests = &control.0.requests;
            let may = |uid| principal.approves || principal.uid == uid;
            let kills = |run: &Run| {
                input.kill && (input.only_runs.is_empty() || input.only_runs.contains(&run.record().id.to_string()))
            };
            let named = requests.requesting_run(&input.id, |run| may(run.record().uid));
            let decided_by =
                named.as_ref().ok().and_then(|run| run.request(&input.id)).map(|request| request.decided_by);
            let standing = requests.standing.remove(|approval| {
                may(approval.uid) && (approval.id == input.id || Some(approval.label()) == decided_by)
            })?;
            if standing.is_empty() {
                let run = named?;
                let revoked = requests.revoke(&run, &input.id, &principal.name).await?;
                if kills(&run) {
                    control.kill_run(&run, &principal.name).await?;
                }
                return Ok(revoked);
            }
            let revoked = control.withdraw(&standing, &principal.name, &kills).await?;
            revoked.into_iter().max_by_key(|request| request.id == input.id).ok_or_else(|| not_found(&input.id))
        })
        .await
    }

    /// Revokes every grant that was made with or under these standing approvals, which are already removed.
    async fn withdraw(
        &self,
        standing: &[StandingApproval],
        by: &str,
        kills: &(dyn Fn(&Run) -> bool + Sync),
    ) -> Result<Vec<CapabilityRequest>, ControlError> {
        let is_under_an_approval = |request: &&CapabilityRequest| {
            request.status == APPROVED
                && standing.iter().any(|approval| request.id == approval.id || request.decided_by == approval.label())
        };
        let mut revoked = Vec::new();
        for run in self
            .0
            .runs
            .live()
            .into_iter()
            .filter(|run| standing.iter().any(|approval| approval.uid == run.record().uid))
        {
            // Taking the lock waits for any grant that is just being made under one of the approvals.
            drop(run.requests.write_lock.lock().await);
            let ids: Vec<_> = run
                .requests
                .all
                .borrow()
                .iter()
                .filter(is_under_an_approval)
                .map(|request| request.id.clone())
                .collect();
            for id in &ids {
                match self.0.requests.revoke(&run, id, by).await {
                    // The grant has just expired, or its run has ended.
                    Err(_) if !run.grants_at(clock::since_boot_nanos()).iter().any(|grant| grant.id == *id) => {}
                    result => revoked.push(result?),
                }
            }
            if kills(&run) && !ids.is_empty() {
                self.kill_run(&run, by).await?;
            }
        }
        for approval in standing {
            if revoked.iter().all(|request| request.id != approval.id) {
                let ended = CapabilityRequest {
                    status: REVOKED.into(),
                    decided_by: by.into(),
                    standing_until_unix_nano: 0,
                    ..approval.describe()
                };
                let changed = Kind::RequestChanged(RequestChanged { request: Some(ended.clone()) });
                self.0.log.append(vec![user_event(approval.uid, changed)]).await?;
                revoked.push(ended);
            }
        }
        Ok(revoked)
    }
}
