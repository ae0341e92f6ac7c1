//! Approving, refusing and revoking, by a person or by a run's parent.

use std::sync::Arc;
use std::time::Duration;

use agsh_api::constants::PENDING;
use agsh_api::proto::event::Kind;
use agsh_api::proto::{
    ApproveRequest, CapabilityRequest, ListRequestsRequest, RefuseRequest, RequestChanged, RevokeRequest,
};
use agsh_audit::Filter;
use agsh_base::error::Context as _;
use agsh_ipc::batch::Change;
use agsh_ipc::run::RunId;
use agsh_policy::{Grant, subset};
use agsh_sys::clock;
use tokio::time::{Instant, timeout_at};

use crate::broker::Broker;
use crate::control::{ControlApi, ControlError, event_of, quoted, to_the_end};
use crate::people::{Principal, Scope};
use crate::requests::ask::MAX_WORDS_BYTES;
use crate::requests::standing::Approved;
use crate::requests::{APPROVED, NANOS, REFUSED, REVOKED, from_log, is_open, to_unix_nano};
use crate::run::Run;

const DEFAULT_SECONDS: u64 = 600;
/// What is needed for longer belongs in the manifest.
const MAX_SECONDS: u64 = 7 * 86_400;
const MAX_STANDING_SECONDS: u64 = 366 * 86_400;

pub(super) struct Approval {
    pub by: String,
    pub note: String,
    pub duration: Duration,
    pub standing_until_unix_nano: i64,
    pub from_parent: bool,
}

/// Zero means the default.
fn duration(seconds: u64) -> Result<Duration, ControlError> {
    match seconds {
        0 => Ok(Duration::from_secs(DEFAULT_SECONDS)),
        1..=MAX_SECONDS => Ok(Duration::from_secs(seconds)),
        _ => Err(ControlError::Invalid(
            "a grant lasts seven days at most; what is needed for longer belongs in the manifest".into(),
        )),
    }
}

fn check_note(note: String) -> Result<String, ControlError> {
    Some(note)
        .filter(|note| note.len() <= MAX_WORDS_BYTES)
        .ok_or_else(|| ControlError::Invalid(format!("a note may have {MAX_WORDS_BYTES} bytes")))
}

fn not_found(id: &str) -> ControlError {
    ControlError::NotFound(format!("you have no request {} of a live run", quoted(id)))
}

/// The request, if it is in one of these `states`.
fn expect(run: &Run, id: &str, states: &[&str]) -> Result<CapabilityRequest, ControlError> {
    let request = run.request(id).ok_or_else(|| not_found(id))?;
    if states.contains(&request.status.as_str()) {
        Ok(request)
    } else {
        Err(ControlError::Conflict(format!("request {id} is {}", request.status)))
    }
}

impl Broker {
    /// The caller holds the run's turn. The approval is logged before the run has it, and taken back if it fails.
    pub(super) async fn grant(
        self: &Arc<Self>,
        run: &Arc<Run>,
        request: CapabilityRequest,
        approval: Approval,
    ) -> Result<CapabilityRequest, ControlError> {
        let Approval { by, note, duration, standing_until_unix_nano, from_parent } = approval;
        let (broker, owner, asked) = (Arc::clone(self), Arc::clone(run), request.clone());
        let prepare = move || {
            let record = owner.record();
            let wish = broker.examine(
                record,
                &asked.id,
                &serde_json::from_str(&asked.manifest).context("cannot read the request")?,
            )?;
            if wish.rights(&record.sealed) != asked.rights {
                return Err(ControlError::Conflict(
                    "a link has changed since the request was made, so the run must ask again".into(),
                ));
            }
            let Some(parent) = broker.parent_of(record).filter(|_| from_parent) else { return Ok((wish, u64::MAX)) };
            let [lent, grants] = [&owner, &parent].map(|run| run.grants_at(clock::since_boot_nanos()));
            let lasts = subset::lasts(
                &record.sealed,
                &lent.iter().filter(|grant| grant.from_parent).collect::<Vec<_>>(),
                &wish,
                &parent.record().sealed,
                &grants.iter().collect::<Vec<_>>(),
            );
            Ok((wish, lasts.map_err(|error| ControlError::Denied(error.to_string()))?))
        };
        let (wish, lasts) = tokio::task::spawn_blocking(prepare).await.context("cannot read the request")??;
        self.settle(run).await?;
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
        // Whoever waits for the request hears of it only once the run has the rights.
        self.log.append(vec![run.request_event(&approved)]).await?;
        let grant = Grant { id: request.id.clone(), wish, since_nanos, until_nanos, from_parent, revoked: false };
        if let Err(problem) = self.line.regrant(run.record().id, Change::Add(grant)).await {
            self.record_request(
                run,
                CapabilityRequest { note: format!("an approval could not be applied: {problem}"), ..request },
            )
            .await?;
            return Err(ControlError::Conflict(problem));
        }
        run.remember(approved.clone());
        Ok(approved)
    }

    async fn refuse(&self, run: &Run, id: &str, by: String, note: String) -> Result<CapabilityRequest, ControlError> {
        let _turn = run.requests.turn.lock().await;
        let refused = CapabilityRequest {
            status: REFUSED.into(),
            decided_by: by,
            note: check_note(note)?,
            ..expect(run, id, &[PENDING])?
        };
        Ok(self.record_request(run, refused).await?)
    }

    async fn revoke(&self, run: &Run, id: &str, by: &str) -> Result<CapabilityRequest, ControlError> {
        let _turn = run.requests.turn.lock().await;
        self.end_grant(run, CapabilityRequest { standing_until_unix_nano: 0, ..expect(run, id, &[APPROVED])? }, by)
            .await
    }

    /// The caller holds the run's turn. The rights go first, since a log that cannot be written must not keep them
    /// in force.
    async fn end_grant(
        &self,
        run: &Run,
        request: CapabilityRequest,
        by: &str,
    ) -> Result<CapabilityRequest, ControlError> {
        self.line.regrant(run.record().id, Change::End(request.id.clone())).await.map_err(ControlError::Unavailable)?;
        let until_unix_nano = clock::now_unix_nano();
        let revoked = CapabilityRequest { status: REVOKED.into(), decided_by: by.into(), until_unix_nano, ..request };
        Ok(self.record_request(run, revoked).await?)
    }

    fn asker(&self, id: &str, may_see: impl Fn(&Run) -> bool) -> Result<Arc<Run>, ControlError> {
        self.live().into_iter().find(|run| run.request(id).is_some() && may_see(run)).ok_or_else(|| not_found(id))
    }

    /// A parent answers its child from what it holds itself, for `seconds` or with `None` not at all.
    pub(crate) async fn answer_child(
        self: Arc<Self>,
        parent: Arc<Run>,
        id: String,
        seconds: Option<u64>,
        note: String,
    ) -> Result<CapabilityRequest, ControlError> {
        let (run, by) = (
            self.asker(&id, |run| run.record().parent_id() == Some(parent.record().id))?,
            format!("run {}", parent.record().id),
        );
        let Some(seconds) = seconds else { return self.refuse(&run, &id, by, note).await };
        let approval = Approval {
            by,
            note: check_note(note)?,
            duration: duration(seconds)?,
            standing_until_unix_nano: 0,
            from_parent: true,
        };
        let _turn = run.requests.turn.lock().await;
        self.grant(&run, expect(&run, &id, &[PENDING])?, approval).await
    }
}

/// How long a listing waits for decisions under way. A run that keeps making them must not hold up the approvers.
const SETTLING: Duration = Duration::from_secs(2);

impl Principal {
    fn sees_requests_of(&self, uid: u32) -> bool {
        self.approves || self.reads_all || self.uid == uid
    }

    fn decides(&self) -> Result<(), ControlError> {
        self.needs(Scope::RequestsDecide)?;
        self.approves
            .then_some(())
            .ok_or_else(|| ControlError::Denied("only root and the group agsh-approvers decide requests".into()))
    }
}

impl ControlApi {
    /// Those that are pending, in force or standing, or with `all` the latest of any kind. The oldest comes first.
    pub async fn requests(
        &self,
        person: &Principal,
        wanted: ListRequestsRequest,
    ) -> Result<Vec<CapabilityRequest>, ControlError> {
        person.needs(Scope::RequestsRead)?;
        let (mut all, deadline) = (Vec::new(), Instant::now() + SETTLING);
        for run in self.0.live().iter().filter(|run| person.sees_requests_of(run.record().uid)) {
            // A decision is in the log before it is here, and whoever has seen it there must find it here too.
            let _turn = timeout_at(deadline, run.requests.turn.lock()).await;
            all.extend(run.requests.all.borrow().iter().cloned());
        }
        let standing = self.0.standing.list()?;
        let mut more: Vec<_> = standing.iter().map(Approved::describe).collect();
        if wanted.all {
            let filter =
                Filter { uid: (!person.approves && !person.reads_all).then_some(person.uid), ..Filter::default() };
            more.extend(self.read_log(person.uid, move |log| from_log(log, filter)).await?);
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
        let (broker, run, duration) =
            (Arc::clone(&self.0), self.0.asker(&order.id, |_| true)?, duration(order.seconds)?);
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
                broker.standing.check_room()?;
            }
            let approved = broker.grant(&run, request, approval).await?;
            if standing_until_unix_nano != 0 {
                broker.standing.add(Approved::of(&approved, &broker.pedigree(&run), duration))?;
            }
            Ok(approved)
        })
        .await
    }

    pub async fn refuse(&self, person: &Principal, order: RefuseRequest) -> Result<CapabilityRequest, ControlError> {
        person.decides()?;
        let (broker, run, by) = (Arc::clone(&self.0), self.0.asker(&order.id, |_| true)?, person.name.clone());
        to_the_end(async move { broker.refuse(&run, &order.id, by, order.note).await }).await
    }

    /// The "no" of the person whose chat `run` is. Whatever was decided meanwhile, the run does not hold the rights
    /// afterwards. Ending its grant takes no scope, since that person can end the whole run by hanging up.
    pub async fn decline(&self, person: &Principal, run: RunId, id: &str) -> Result<CapabilityRequest, ControlError> {
        let run = self.0.asker(id, |asker| asker.record().id == run)?;
        let (broker, person, id) = (Arc::clone(&self.0), person.clone(), id.to_owned());
        to_the_end(async move {
            let _turn = run.requests.turn.lock().await;
            broker.settle(&run).await?;
            let request = run.request(&id).ok_or_else(|| not_found(&id))?;
            match request.status.as_str() {
                APPROVED => {
                    broker.end_grant(&run, CapabilityRequest { note: String::new(), ..request }, &person.name).await
                }
                PENDING if person.decides().is_ok() => {
                    let refused = CapabilityRequest { status: REFUSED.into(), decided_by: person.name, ..request };
                    Ok(broker.record_request(&run, refused).await?)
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
            let (broker, may) = (&control.0, |uid| person.approves || person.uid == uid);
            let named = broker.asker(&order.id, |run| may(run.record().uid));
            let decided_by =
                named.as_ref().ok().and_then(|run| run.request(&order.id)).map(|request| request.decided_by);
            let standing =
                broker.standing.remove(|it| may(it.uid) && (it.id == order.id || Some(it.cite()) == decided_by))?;
            if standing.is_empty() {
                let (run, by) = (named?, &person.name);
                let revoked = broker.revoke(&run, &order.id, by).await?;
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
        for run in self.0.live().into_iter().filter(|run| standing.iter().any(|one| one.uid == run.record().uid)) {
            // A grant that is being made under one of them has this turn.
            drop(run.requests.turn.lock().await);
            let ids: Vec<_> = run.requests.all.borrow().iter().filter(is_under_one).map(|it| it.id.clone()).collect();
            for id in &ids {
                match self.0.revoke(&run, id, by).await {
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
