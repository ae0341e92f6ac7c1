//! Validates and records a run's request for rights.

use std::sync::Arc;
use std::time::Instant;

use agsh_api::constants::PENDING;
use agsh_api::proto::{CapabilityRequest, Denial};
use agsh_api::verb_spec::Object;
use agsh_base::error::Context as _;
use agsh_host::Host;
use agsh_ipc::run::{RunRecord, Tier};
use agsh_policy::error::Error;
use agsh_policy::{Evaluator, RequestedRights, verbs};
use agsh_stores::request_status::{APPROVED, REFUSED, REVOKED};
use agsh_verbs::MAX_REASON_BYTES;
use serde_json::Value;

use crate::error::ControlError;
use crate::random::random_hex;
use crate::requests::decide::Approval;
use crate::requests::denials::recent_denials;
use crate::requests::service::{MAX_REQUESTS_PER_MINUTE, Requests};
use crate::run::Run;

const MAX_PENDING: usize = 8;

impl Requests {
    /// Parses the rights that `request` asks for, and checks that an approval could give them to `run`. Of the switches
    /// in `request.gives_back`, those are kept that stand in their way. This function blocks.
    pub(crate) fn validate_request(
        &self,
        run: &RunRecord,
        request: &CapabilityRequest,
    ) -> Result<RequestedRights, ControlError> {
        let invalid = |error: Error| ControlError::Invalid(error.to_string());
        let manifest = serde_json::from_str(&request.manifest).context("cannot read the request")?;
        let origin = format!("grant {}", request.id);
        let mut requested_rights =
            RequestedRights::parse(&manifest, request.command.clone(), &run.sealed, &origin).map_err(invalid)?;
        let thrown = request.gives_back.try_into().unwrap_or(0);
        requested_rights.gives_back = run.sealed.switches_against(&requested_rights, thrown).map_err(invalid)?;
        requested_rights.check(&run.sealed).map_err(invalid)?;
        let mut widened = RunRecord { sealed: run.sealed.widened([&requested_rights]), ..run.clone() };
        Host::load(&self.home).and_then(|host| host.check_ceiling(&mut widened.sealed, &self.home)).map_err(invalid)?;
        if run.tier == Tier::Landlock && requested_rights.has_rights() && !request.command.is_empty() {
            return Err(ControlError::Invalid(
                "the landlock tier cannot give a right to one command; ask for the whole run".into(),
            ));
        }
        if run.tier == Tier::Landlock && requested_rights.needs_kernel() {
            return Err(ControlError::Invalid(
                "the landlock tier can give a live run only verbs and HTTP rules; the rest takes a new run".into(),
            ));
        }
        if self.identities.has_invalid_agent(&widened) {
            return Err(ControlError::Invalid("this is beyond the tier of the run's agent".into()));
        }
        Ok(requested_rights)
    }

    /// Whether an approval could grant the single right in `manifest`, which a refusal suggests requesting. It makes
    /// only those checks of [`Self::validate_request`] that the refusal's decision has not already made. It compiles
    /// nothing, since a run can be refused very often.
    pub(crate) fn could_grant(&self, run: &RunRecord, manifest: &Value) -> bool {
        let Some(verb) = manifest["verbs"][0].as_str() else {
            return run.tier == Tier::Bpf || manifest["net"]["http"].is_array();
        };
        let mut widened = run.clone();
        widened.sealed.verbs.push(verb.into());
        verbs::autonomy_for(verb) <= Some(run.sealed.limits.autonomy()) && !self.identities.has_invalid_agent(&widened)
    }

    /// Records a request, and grants it at once if a standing approval covers it.
    pub(crate) async fn ask(
        self: Arc<Self>,
        run: Arc<Run>,
        manifest: Object,
        command: Vec<String>,
        reason: String,
        held: bool,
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
            let record = requester.record();
            let draft = CapabilityRequest {
                manifest: Value::from(manifest).to_string(),
                command,
                gives_back: requester.switches.thrown().into(),
                ..requester.blank_request(random_hex::<4>()?)
            };
            let requested_rights = requests.validate_request(record, &draft)?;
            let causes = requester.switches.causes(0);
            let before = requester.base_evaluator.narrowed(0, &causes).context("cannot read the request")?;
            let after = Evaluator::new(record.sealed.widened([&requested_rights]))
                .and_then(|after| after.narrowed(0, &causes))
                .context("cannot read the request")?;
            let would_be_allowed = |denial: &Denial| {
                after.allows_recorded(&denial.operation, &denial.target)
                    && !before.allows_recorded(&denial.operation, &denial.target)
            };
            let request = CapabilityRequest {
                reason: reason.trim().into(),
                rights: requested_rights.rights(&record.sealed),
                denials: recent_denials(&requests.log, record.id.to_string(), would_be_allowed)?,
                gives_back: requested_rights.gives_back.into(),
                held,
                ..draft
            };
            Ok::<_, ControlError>(request)
        };
        let request = tokio::task::spawn_blocking(draft).await.context("cannot read the request")??;

        self.reconcile(&run).await?;
        let all = run.requests.all.borrow().clone();
        // A repeat only counts up the existing request, even a refused one, so that a run cannot wear an approver down.
        let is_same = |known: &&CapabilityRequest| {
            known.rights == request.rights && [PENDING, APPROVED, REFUSED].contains(&known.status.as_str())
        };
        if let Some(same) = all.iter().rfind(is_same) {
            let repeated = CapabilityRequest { repeats: same.repeats.saturating_add(1), ..same.clone() };
            return Ok(self.record_request(&run, repeated).await?);
        }
        // A standing approval does not restore rights that were revoked from this run. Only a person can.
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
        // The standing approval may have expired while the request was being logged.
        let Some(duration) = standing.duration() else { return Ok(request) };
        let approval = Approval {
            by: standing.label(),
            note: standing.note,
            duration,
            standing_until_unix_nano: standing.until_unix_nano,
            from_parent: false,
        };
        // If the grant cannot be applied at the moment, the request stays pending for a person to decide.
        Ok(self.grant(&run, request.clone(), approval).await.unwrap_or(request))
    }
}
