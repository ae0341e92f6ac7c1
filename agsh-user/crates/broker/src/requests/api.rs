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
use agsh_sys::clock;
use tokio::time::{Instant, timeout_at};

use crate::control::{ControlApi, to_the_end};
use crate::error::ControlError;
use crate::log_entry::event_of;
use crate::principal::{Principal, Scope};
use crate::requests::decide::{Approval, check_note, duration, expect, not_found};
use crate::requests::history::from_log;
use crate::requests::reconcile::NANOS;
use crate::requests::standing::Approved;
use crate::requests::status::{APPROVED, REFUSED, REVOKED, is_open};

const MAX_STANDING_SECONDS: u64 = 366 * 86_400;
/// How long a listing waits for decisions under way. A run that keeps making them must not hold up the approvers.
const SETTLING: Duration = Duration::from_secs(2);

impl ControlApi {
    /// Those that are pending, in force or standing, or with `all` the latest of any kind. The oldest comes first.
    pub async fn requests(
        &self,
        person: &Principal,
        wanted: ListRequestsRequest,
    ) -> Result<Vec<CapabilityRequest>, ControlError> {
        person.needs(Scope::RequestsRead)?;
        let (mut all, deadline) = (Vec::new(), Instant::now() + SETTLING);
        for run in self.0.runs.live().iter().filter(|run| person.sees_requests_of(run.record().uid)) {
            // A decision is in the log before it is here, and whoever has seen it there must find it here too.
            let _turn = timeout_at(deadline, run.requests.turn.lock()).await;
            all.extend(run.requests.all.borrow().iter().cloned());
        }
        let standing = self.0.requests.standing.list()?;
        let mut more: Vec<_> = standing.iter().map(Approved::describe).collect();
        if wanted.all {
            let filter =
                Filter { uid: (!person.approves && !person.reads_all).then_some(person.uid), ..Filter::default() };
            more.extend(self.0.readers.read(person.uid, move |log| from_log(log, filter)).await?);
        }
        for request in more {
            if all.iter().all(|known| known.id != request.id) {
                all.push(request);
            }
        }
        all.retain(|request| {
            person.sees_requests_of(request.uid)
                && (wanted.all || is_open(request) || standing.iter().any(|it| it.id == request.id))
        });
        all.sort_by_key(|request| request.requested_unix_nano);
        Ok(all)
    }

    /// A refusal can be overturned.
    pub async fn approve(&self, person: &Principal, order: ApproveRequest) -> Result<CapabilityRequest, ControlError> {
        person.decides()?;
        if order.standing_seconds > MAX_STANDING_SECONDS {
            return Err(ControlError::Invalid("an approval stands for a year at most".into()));
        }
        let requests = Arc::clone(&self.0.requests);
        let run = requests.asker(&order.id, |_| true)?;
        let duration = duration(order.seconds)?;
        let standing_until_unix_nano = if order.standing_seconds == 0 {
            0
        } else {
            clock::now_unix_nano().saturating_add_unsigned(order.standing_seconds * NANOS)
        };
        let approval = Approval {
            by: person.name.clone(),
            note: check_note(order.note)?,
            duration,
            standing_until_unix_nano,
            from_parent: false,
        };
        to_the_end(async move {
            let _turn = run.requests.turn.lock().await;
            let request = expect(&run, &order.id, &[PENDING, REFUSED])?;
            if standing_until_unix_nano != 0 {
                requests.standing.check_room()?;
            }
            let approved = requests.grant(&run, request, approval).await?;
            if standing_until_unix_nano != 0 {
                requests.standing.add(Approved::of(&approved, &requests.runs.pedigree(&run), duration))?;
            }
            Ok(approved)
        })
        .await
    }

    pub async fn refuse(&self, person: &Principal, order: RefuseRequest) -> Result<CapabilityRequest, ControlError> {
        person.decides()?;
        let requests = Arc::clone(&self.0.requests);
        let run = requests.asker(&order.id, |_| true)?;
        let by = person.name.clone();
        to_the_end(async move { requests.refuse(&run, &order.id, by, order.note).await }).await
    }

    /// The "no" of the person whose chat `run` is. Whatever was decided meanwhile, the run does not hold the rights
    /// afterwards. Ending its grant takes no scope, since that person can end the whole run by hanging up.
    pub async fn decline(&self, person: &Principal, run: RunId, id: &str) -> Result<CapabilityRequest, ControlError> {
        let run = self.0.requests.asker(id, |asker| asker.record().id == run)?;
        let requests = Arc::clone(&self.0.requests);
        let person = person.clone();
        let id = id.to_owned();
        to_the_end(async move {
            let _turn = run.requests.turn.lock().await;
            requests.settle(&run).await?;
            let request = run.request(&id).ok_or_else(|| not_found(&id))?;
            match request.status.as_str() {
                APPROVED => {
                    requests.end_grant(&run, CapabilityRequest { note: String::new(), ..request }, &person.name).await
                }
                PENDING if person.decides().is_ok() => {
                    let refused = CapabilityRequest { status: REFUSED.into(), decided_by: person.name, ..request };
                    Ok(requests.record_request(&run, refused).await?)
                }
                _ => Ok(request),
            }
        })
        .await
    }

    /// It only narrows, so a run's own user may do it too. With a standing approval go all grants made under it.
    pub async fn revoke(&self, person: &Principal, order: RevokeRequest) -> Result<CapabilityRequest, ControlError> {
        person.needs(Scope::RequestsDecide)?;
        let (control, person) = (self.clone(), person.clone());
        to_the_end(async move {
            let requests = &control.0.requests;
            let may = |uid| person.approves || person.uid == uid;
            let named = requests.asker(&order.id, |run| may(run.record().uid));
            let decided_by =
                named.as_ref().ok().and_then(|run| run.request(&order.id)).map(|request| request.decided_by);
            let standing =
                requests.standing.remove(|it| may(it.uid) && (it.id == order.id || Some(it.cite()) == decided_by))?;
            if standing.is_empty() {
                let (run, by) = (named?, &person.name);
                let revoked = requests.revoke(&run, &order.id, by).await?;
                return if order.kill { control.end(&run, by).await.map(|()| revoked) } else { Ok(revoked) };
            }
            let revoked = control.withdraw(&standing, &person.name, order.kill).await?;
            revoked.into_iter().max_by_key(|request| request.id == order.id).ok_or_else(|| not_found(&order.id))
        })
        .await
    }

    /// Revokes every grant that was made with or under these approvals, which no longer stand.
    async fn withdraw(
        &self,
        standing: &[Approved],
        by: &str,
        kill: bool,
    ) -> Result<Vec<CapabilityRequest>, ControlError> {
        let is_under_one = |it: &&CapabilityRequest| {
            it.status == APPROVED && standing.iter().any(|one| it.id == one.id || it.decided_by == one.cite())
        };
        let mut revoked = Vec::new();
        for run in self.0.runs.live().into_iter().filter(|run| standing.iter().any(|one| one.uid == run.record().uid)) {
            // A grant that is being made under one of them has this turn.
            drop(run.requests.turn.lock().await);
            let ids: Vec<_> = run.requests.all.borrow().iter().filter(is_under_one).map(|it| it.id.clone()).collect();
            for id in &ids {
                match self.0.requests.revoke(&run, id, by).await {
                    // It has just expired, or its run has ended.
                    Err(_) if !run.grants_at(clock::since_boot_nanos()).iter().any(|grant| grant.id == *id) => {}
                    result => revoked.push(result?),
                }
            }
            if kill && !ids.is_empty() {
                self.end(&run, by).await?;
            }
        }
        for one in standing {
            if revoked.iter().all(|request| request.id != one.id) {
                let ended = CapabilityRequest {
                    status: REVOKED.into(),
                    decided_by: by.into(),
                    standing_until_unix_nano: 0,
                    ..one.describe()
                };
                self.0
                    .log
                    .append(vec![event_of(
                        one.uid,
                        Kind::RequestChanged(RequestChanged { request: Some(ended.clone()) }),
                    )])
                    .await?;
                revoked.push(ended);
            }
        }
        Ok(revoked)
    }
}
