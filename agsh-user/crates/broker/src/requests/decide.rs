//! Approves, refuses and revokes requests, on behalf of a person or of the run's parent.

use std::sync::Arc;
use std::time::Duration;

use agsh_api::constants::PENDING;
use agsh_api::proto::CapabilityRequest;
use agsh_base::error::Context as _;
use agsh_base::text::quoted;
use agsh_ipc::batch::Change;
use agsh_policy::{Grant, subset};
use agsh_stores::request_status::{APPROVED, REFUSED, REVOKED};
use agsh_sys::clock;
use agsh_verbs::MAX_REASON_BYTES;

use crate::error::ControlError;
use crate::requests::reconcile::to_unix_nano;
use crate::requests::service::Requests;
use crate::run::Run;

const DEFAULT_SECONDS: u64 = 600;
/// The longest grant. Rights that are needed for longer belong in the manifest.
const MAX_SECONDS: u64 = 7 * 86_400;

pub(crate) struct Approval {
    pub by: String,
    pub note: String,
    pub duration: Duration,
    pub standing_until_unix_nano: i64,
    pub from_parent: bool,
}

/// Validates a grant's duration. Zero selects the default.
pub(crate) fn duration(seconds: u64) -> Result<Duration, ControlError> {
    match seconds {
        0 => Ok(Duration::from_secs(DEFAULT_SECONDS)),
        1..=MAX_SECONDS => Ok(Duration::from_secs(seconds)),
        _ => Err(ControlError::Invalid(
            "a grant lasts seven days at most; what is needed for longer belongs in the manifest".into(),
        )),
    }
}

pub(crate) fn check_note(note: String) -> Result<String, ControlError> {
    if note.len() > MAX_REASON_BYTES {
        return Err(ControlError::Invalid(format!("a note may have {MAX_REASON_BYTES} bytes")));
    }
    Ok(note)
}

pub(crate) fn not_found(id: &str) -> ControlError {
    ControlError::NotFound(format!("you have no request {} of a live run", quoted(id)))
}

/// Returns the request `id` of `run`, if its status is one of `states`.
pub(crate) fn require_status(run: &Run, id: &str, states: &[&str]) -> Result<CapabilityRequest, ControlError> {
    let request = run.request(id).ok_or_else(|| not_found(id))?;
    if states.contains(&request.status.as_str()) {
        Ok(request)
    } else {
        Err(ControlError::Conflict(format!("request {id} is {}", request.status)))
    }
}

impl Requests {
    /// Approves a request. The approval is logged before the run gets the rights, and is reverted in the log if the
    /// enforcer cannot apply it. The caller must hold the run's `write_lock`.
    pub(crate) async fn grant(
        self: &Arc<Self>,
        run: &Arc<Run>,
        request: CapabilityRequest,
        approval: Approval,
    ) -> Result<CapabilityRequest, ControlError> {
        let Approval { by, note, duration, standing_until_unix_nano, from_parent } = approval;
        let requests = Arc::clone(self);
        let owner = Arc::clone(run);
        let asked = request.clone();
        let prepare = move || {
            let record = owner.record();
            let requested_rights = requests.validate_request(record, &asked)?;
            if requested_rights.rights(&record.sealed) != asked.rights {
                return Err(ControlError::Conflict(
                    "a link has changed since the request was made, so the run must ask again".into(),
                ));
            }
            let parent = if from_parent { requests.runs.parent_of(record) } else { None };
            let Some(parent) = parent else { return Ok((requested_rights, u64::MAX)) };
            if asked.gives_back != 0 || !asked.command.is_empty() {
                return Err(ControlError::Denied(
                    "only a person approves a command, or gives back what a switch has taken".into(),
                ));
            }
            let lent = owner.grants_at(clock::since_boot_nanos());
            let grants = parent.grants_at(clock::since_boot_nanos());
            let lasts = subset::grant_expiry(
                &record.sealed,
                &lent.iter().filter(|grant| grant.from_parent).collect::<Vec<_>>(),
                &requested_rights,
                &parent.record().sealed,
                &grants.iter().filter(|grant| grant.reaches(0)).collect::<Vec<_>>(),
            );
            Ok((requested_rights, lasts.map_err(|error| ControlError::Denied(error.to_string()))?))
        };
        let (requested_rights, lasts) =
            tokio::task::spawn_blocking(prepare).await.context("cannot read the request")??;
        self.reconcile(run).await?;
        let since_nanos = clock::since_boot_nanos();
        let until_nanos = lasts.min(since_nanos.saturating_add(duration.as_nanos().try_into().unwrap_or(0)));
        let approved = CapabilityRequest {
            status: APPROVED.into(),
            decided_by: by,
            note,
            until_unix_nano: to_unix_nano(until_nanos),
            standing_until_unix_nano,
            ..request.clone()
        };
        // The in-memory state is updated only below, so that a waiter sees the approval once the run has the rights.
        self.log.append(vec![run.request_event(&approved)]).await?;
        let grant = Grant {
            id: request.id.clone(),
            requested: requested_rights,
            since_nanos,
            until_nanos,
            from_parent,
            revoked: false,
            serial: 0,
        };
        if let Err(problem) = self.enforcer.regrant(run.record().id, Change::Add(grant)).await {
            let note = format!("an approval could not be applied: {problem}");
            self.record_request(run, CapabilityRequest { note, ..request }).await?;
            return Err(ControlError::Conflict(problem));
        }
        if !approved.command.is_empty() {
            run.send_tickets().await;
        }
        run.remember(approved.clone());
        Ok(approved)
    }

    pub(crate) async fn refuse(
        &self,
        run: &Run,
        id: &str,
        by: String,
        note: String,
    ) -> Result<CapabilityRequest, ControlError> {
        let _guard = run.requests.write_lock.lock().await;
        let refused = CapabilityRequest {
            status: REFUSED.into(),
            decided_by: by,
            note: check_note(note)?,
            ..require_status(run, id, &[PENDING])?
        };
        Ok(self.record_request(run, refused).await?)
    }

    pub(crate) async fn revoke(&self, run: &Run, id: &str, by: &str) -> Result<CapabilityRequest, ControlError> {
        let _guard = run.requests.write_lock.lock().await;
        let request = require_status(run, id, &[APPROVED])?;
        self.end_grant(run, CapabilityRequest { standing_until_unix_nano: 0, ..request }, by).await
    }

    /// Revokes a grant. The rights are removed before that is logged, since an unwritable log must not keep them in
    /// force. The caller must hold the run's `write_lock`.
    pub(crate) async fn end_grant(
        &self,
        run: &Run,
        request: CapabilityRequest,
        by: &str,
    ) -> Result<CapabilityRequest, ControlError> {
        self.enforcer
            .regrant(run.record().id, Change::End(request.id.clone()))
            .await
            .map_err(ControlError::Unavailable)?;
        if !request.command.is_empty() {
            run.send_tickets().await;
        }
        let until_unix_nano = clock::now_unix_nano();
        let revoked = CapabilityRequest { status: REVOKED.into(), decided_by: by.into(), until_unix_nano, ..request };
        Ok(self.record_request(run, revoked).await?)
    }

    pub(crate) fn requesting_run(&self, id: &str, may_see: impl Fn(&Run) -> bool) -> Result<Arc<Run>, ControlError> {
        self.runs.live().into_iter().find(|run| run.request(id).is_some() && may_see(run)).ok_or_else(|| not_found(id))
    }

    /// Lets a parent decide its child's request, out of the rights that the parent holds itself. It approves for
    /// `seconds`, or refuses if that is `None`.
    pub(crate) async fn answer_child(
        self: Arc<Self>,
        parent: Arc<Run>,
        id: String,
        seconds: Option<u64>,
        note: String,
    ) -> Result<CapabilityRequest, ControlError> {
        let run = self.requesting_run(&id, |run| run.record().parent_id() == Some(parent.record().id))?;
        let by = format!("run {}", parent.record().id);
        let Some(seconds) = seconds else { return self.refuse(&run, &id, by, note).await };
        let approval = Approval {
            by,
            note: check_note(note)?,
            duration: duration(seconds)?,
            standing_until_unix_nano: 0,
            from_parent: true,
        };
        let _guard = run.requests.write_lock.lock().await;
        self.grant(&run, require_status(&run, &id, &[PENDING])?, approval).await
    }
}
