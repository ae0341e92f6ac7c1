//! A run's side of a request.

use std::sync::Arc;
use std::time::Instant;

use agsh_api::constants::PENDING;
use agsh_api::proto::{CapabilityRequest, Denial};
use agsh_api::verb_spec::Object;
use agsh_base::error::Context as _;
use agsh_ipc::run::{RunRecord, Tier};
use agsh_policy::error::Error;
use agsh_policy::{Evaluator, Host, RequestedRights, verbs};
use agsh_verbs::MAX_REASON_BYTES;
use serde_json::Value;

use crate::error::ControlError;
use crate::random::random_hex;
use crate::requests::decide::Approval;
use crate::requests::denials::recent_denials;
use crate::requests::service::{MAX_REQUESTS_PER_MINUTE, Requests};
use crate::requests::status::{APPROVED, REFUSED, REVOKED};
use crate::run::Run;

const MAX_PENDING: usize = 8;

impl Requests {
    /// What `manifest` asks for, if an approval could give it to `run`. It blocks.
    pub(crate) fn validate_request(
        &self,
        run: &RunRecord,
        id: &str,
        manifest: &Object,
    ) -> Result<RequestedRights, ControlError> {
        let invalid = |error: Error| ControlError::Invalid(error.to_string());
        let requested_rights =
            RequestedRights::parse(manifest, &run.sealed, &format!("grant {id}")).map_err(invalid)?;
        requested_rights.check(&run.sealed).map_err(invalid)?;
        let mut widened = RunRecord { sealed: run.sealed.widened([&requested_rights]), ..run.clone() };
        Host::load(&self.home).and_then(|host| host.check_ceiling(&mut widened.sealed, &self.home)).map_err(invalid)?;
        if run.tier == Tier::Landlock && requested_rights.needs_the_kernel() {
            return Err(ControlError::Invalid(
                "the landlock tier can give a live run only verbs and HTTP rules; the rest takes a new run".into(),
            ));
        }
        if self.identities.has_invalid_agent(&widened) {
            return Err(ControlError::Invalid("this is beyond the tier of the run's agent".into()));
        }
        Ok(requested_rights)
    }

    /// The checks of [`Self::validate_request`] that a decision has not made already, for the `manifest` of a refusal's
    /// request, which has one right. It compiles nothing, since a run can be refused very often.
    pub(crate) fn could_grant(&self, run: &RunRecord, manifest: &Value) -> bool {
        let Some(verb) = manifest["verbs"][0].as_str() else {
            return run.tier == Tier::Bpf || manifest["net"]["http"].is_array();
        };
        let mut widened = run.clone();
        widened.sealed.verbs.push(verb.into());
        verbs::autonomy_for(verb) <= Some(run.sealed.limits.autonomy()) && !self.identities.has_invalid_agent(&widened)
    }

    pub(crate) async fn ask(
        self: Arc<Self>,
        run: Arc<Run>,
        manifest: Object,
        reason: String,
    ) -> Result<CapabilityRequest, ControlError> {
        if !(1..=MAX_REASON_BYTES).contains(&reason.trim().len()) {
            return Err(ControlError::Invalid(format!(
                "give a reason of up to {MAX_REASON_BYTES} bytes, for the person who decides"
            )));
        }
        if !self.throttle.try_acquire(run.record().uid, Instant::now()) {
            return Err(ControlError::Exhausted(format!(
                "a user's runs may make {MAX_REQUESTS_PER_MINUTE} requests a minute; wait with get_request"
            )));
        }
        let _guard = run.requests.write_lock.lock().await;
        let requests = Arc::clone(&self);
        let requester = Arc::clone(&run);
        let draft = move || {
            let (id, record) = (random_hex::<4>()?, requester.record());
            let requested_rights = requests.validate_request(record, &id, &manifest)?;
            let (before, after) = (
                &requester.base_evaluator,
                Evaluator::new(record.sealed.widened([&requested_rights])).context("cannot read the request")?,
            );
            let would_be_allowed = |denial: &Denial| {
                after.allows_again(&denial.operation, &denial.target)
                    && !before.allows_again(&denial.operation, &denial.target)
            };
            let request = CapabilityRequest {
                reason: reason.trim().into(),
                rights: requested_rights.rights(&record.sealed),
                denials: recent_denials(&requests.log, record.id.to_string(), would_be_allowed)?,
                manifest: Value::from(manifest).to_string(),
                ..requester.blank_request(id)
            };
            Ok::<_, ControlError>(request)
        };
        let request = tokio::task::spawn_blocking(draft).await.context("cannot read the request")??;

        self.reconcile(&run).await?;
        let all = run.requests.all.borrow().clone();
        // A refusal stands, so that asking again does not wear a person down.
        let is_same = |known: &&CapabilityRequest| {
            known.rights == request.rights && [PENDING, APPROVED, REFUSED].contains(&known.status.as_str())
        };
        if let Some(same) = all.iter().rfind(is_same) {
            return Ok(self
                .record_request(&run, CapabilityRequest { repeats: same.repeats.saturating_add(1), ..same.clone() })
                .await?);
        }
        // What a person has taken back from this run, only a person gives again.
        let was_revoked = all.iter().any(|known| known.rights == request.rights && known.status == REVOKED);
        let standing = if was_revoked {
            None
        } else {
            self.standing.find(request.uid, &self.runs.manifest_chain(&run), &request.rights)?
        };
        if standing.is_none() && all.iter().filter(|known| known.status == PENDING).count() >= MAX_PENDING {
            return Err(ControlError::Exhausted(format!(
                "a run may have {MAX_PENDING} requests pending; wait with get_request"
            )));
        }
        let request = self.record_request(&run, request).await?;
        let Some(standing) = standing else { return Ok(request) };
        // It may have ended while the request was being logged.
        let Some(duration) = standing.duration() else { return Ok(request) };
        let approval = Approval {
            by: standing.label(),
            note: standing.note,
            duration,
            standing_until_unix_nano: standing.until_unix_nano,
            from_parent: false,
        };
        // If it cannot be applied just now, it waits for a person like any other.
        Ok(self.grant(&run, request.clone(), approval).await.unwrap_or(request))
    }
}
