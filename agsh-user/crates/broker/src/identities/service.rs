//! Adds and removes identities. Other files of this directory extend [`Identities`] with tokens and logins.

use std::path::Path;
use std::sync::Arc;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{AddIdentityRequest, Event, Identity, IdentityChange, Token, TokenChange};
use agsh_api::render;
use agsh_audit::Log;
use agsh_audit::sqlite::Error;
use agsh_base::fairness::Throttle;
use agsh_base::text::quoted;
use agsh_manifest::agent::{self, Tier};
use agsh_stores::identities::{Hash, Store, StoredLogin};
use agsh_sys::clock;
use tokio::sync::{Mutex, watch};

use crate::error::ControlError;
use crate::log_entry::user_event;
use crate::principal::{Principal, name_of};
use crate::run::Run;
use crate::run_table::RunTable;

pub(crate) const PERSON: &str = "person";
pub(crate) const AGENT: &str = "agent";
/// `OWNER` and `CHAT` are the reserved names of the identities that genesis creates.
const OWNER: &str = "owner";
const CHAT: &str = "chat";
/// Bounds what one user can make the broker store.
const IDENTITIES_PER_USER: usize = 256;
const MAX_NAME_BYTES: usize = 32;
/// Anyone who can reach a listener can cause a refusal, and must not be able to fill the log that way.
const REFUSALS_LOGGED_PER_MINUTE: u32 = 1;
/// Logins are limited because each is logged. This is far more than a person needs.
pub(crate) const LOGINS_PER_MINUTE: u32 = 30;

pub(crate) struct Identities {
    pub log: Log,
    runs: Arc<RunTable>,
    pub store: Store,
    /// Held from validating a change until it is logged and stored.
    pub write_lock: Mutex<()>,
    /// Signalled whenever a token is revoked or a login ends.
    pub withdrawn: watch::Sender<()>,
    /// Limits how often refusals are logged. This and `logins` are keyed by the token's id.
    pub refusals: Throttle<String>,
    pub logins: Throttle<String>,
}

impl Identities {
    pub(crate) fn open(state: &Path, log: &Log, runs: &Arc<RunTable>) -> Result<Self, Error> {
        Ok(Self {
            log: log.clone(),
            runs: Arc::clone(runs),
            store: Store::open(state)?,
            write_lock: Mutex::new(()),
            withdrawn: watch::Sender::new(()),
            refusals: Throttle::new(REFUSALS_LOGGED_PER_MINUTE),
            logins: Throttle::new(LOGINS_PER_MINUTE),
        })
    }

    /// Lists the user's own identities, followed by root's agents of the member tier. Those are shared because they can
    /// only restrict a run.
    pub(crate) fn visible_to(&self, uid: u32) -> Result<Vec<Identity>, ControlError> {
        let mut identities = self.store.identities(uid)?;
        if uid != 0 {
            identities.extend(self.store.identities(0)?.into_iter().filter(|root| root.tier == Tier::Member.name()));
        }
        Ok(identities)
    }

    pub(crate) fn find_owned(&self, uid: u32, name: &str) -> Result<Identity, ControlError> {
        let found = self.store.identities(uid)?.into_iter().find(|identity| identity.name == name);
        found.ok_or_else(|| ControlError::NotFound(format!("there is no identity {}", quoted(name))))
    }

    pub(crate) fn login(&self, hash: &Hash) -> Result<StoredLogin, ControlError> {
        self.store.login(hash)?.ok_or_else(no_login)
    }

    /// Creates the two identities that every user starts with, `owner` and `chat`.
    pub(crate) async fn genesis(&self, principal: &Principal, uid: u32) -> Result<Vec<Identity>, ControlError> {
        let owner = new_identity(uid, OWNER, Some((Tier::Owner, agent::FULL_AUTONOMY)), &principal.name)?;
        let chat = new_identity(uid, CHAT, Some((Tier::Member, 1)), &render::qualified_name(&owner.user, OWNER))?;
        let made = vec![owner, chat];
        self.create(uid, &made).await?;
        Ok(made)
    }

    pub(crate) async fn add(
        &self,
        principal: &Principal,
        uid: u32,
        request: AddIdentityRequest,
    ) -> Result<Identity, ControlError> {
        check_name(&request.name)?;
        let identity = new_identity(uid, &request.name, bounds(&request)?, &principal.name)?;
        self.create(uid, std::slice::from_ref(&identity)).await?;
        Ok(identity)
    }

    /// Adds identities. They are logged before they are stored, as is every change that gives a right.
    async fn create(&self, uid: u32, new: &[Identity]) -> Result<(), ControlError> {
        let _guard = self.write_lock.lock().await;
        let held = self.store.identities(uid)?;
        if let Some(taken) = held.iter().find(|held| new.iter().any(|identity| identity.name == held.name)) {
            return Err(ControlError::Conflict(match taken.name.as_str() {
                OWNER | CHAT => format!("genesis runs once, and {} has had it", taken.user),
                name => format!("there is already an identity `{name}`"),
            }));
        }
        if held.len() + new.len() > IDENTITIES_PER_USER {
            return Err(ControlError::Exhausted(format!("a user may have {IDENTITIES_PER_USER} identities")));
        }
        self.log.append(new.iter().map(|made| change(Kind::IdentityAdded, made, &made.created_by)).collect()).await?;
        Ok(self.store.add_identities(new)?)
    }

    /// Removes an identity from the store and revokes its tokens. The caller must log the events and kill the runs.
    pub(crate) async fn remove(&self, uid: u32, name: &str, by: &str) -> Result<Removal, ControlError> {
        let _guard = self.write_lock.lock().await;
        let identity = self.find_owned(uid, name)?;
        if [OWNER, CHAT].contains(&name) {
            return Err(ControlError::Conflict(format!("`{name}` was made by genesis, which runs once, so it stays")));
        }
        let revoked = self.store.remove_identity(&identity)?;
        let mut events: Vec<_> = revoked.iter().map(|token| revocation(token, by)).collect();
        events.push(change(Kind::IdentityRemoved, &identity, by));
        let mut runs = self.runs.live();
        runs.retain(|run| {
            run.record().agent.as_ref().is_some_and(|agent| agent.uid == identity.uid && agent.name == identity.name)
        });
        Ok(Removal { identity, events, runs })
    }

    /// Wakes the open streams and logs a change that has taken a right away. Such a change is stored before it is
    /// logged, so that it holds even if the log is unwritable.
    pub(crate) async fn log_withdrawal(&self, events: Vec<Event>) -> Result<(), ControlError> {
        self.withdrawn.send_replace(());
        let logged = self.log.append(events).await;
        logged.map_err(|error| ControlError::Unavailable(format!("that is done, but is not in the log: {error}")))
    }
}

/// An identity that has just been removed, and what is left to do about it.
pub(crate) struct Removal {
    pub identity: Identity,
    pub events: Vec<Event>,
    /// The live runs that were started as this agent.
    pub runs: Vec<Arc<Run>>,
}

fn check_name(name: &str) -> Result<(), ControlError> {
    let is_plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_'));
    if !is_plain || !name.starts_with(char::is_alphabetic) || name.len() > MAX_NAME_BYTES {
        return Err(ControlError::Invalid(format!(
            "{} cannot be a name; start with a letter, and use at most {MAX_NAME_BYTES} of a-z, 0-9, `-` and `_`",
            quoted(name)
        )));
    }
    if [OWNER, CHAT].contains(&name) {
        return Err(ControlError::Invalid(format!("the name `{name}` is for `agsh identity genesis` to give")));
    }
    Ok(())
}

/// Validates the tier and the autonomy that `request` asks for. Returns `None` for a person's identity.
fn bounds(request: &AddIdentityRequest) -> Result<Option<(Tier, u32)>, ControlError> {
    let invalid = |problem: &str| Err(ControlError::Invalid(problem.into()));
    let tier = if request.tier.is_empty() { Some(Tier::Member) } else { Tier::parse(&request.tier) };
    match (request.kind.as_str(), tier, request.autonomy.unwrap_or(1)) {
        (PERSON, ..) if request.tier.is_empty() && request.autonomy.is_none() => Ok(None),
        (PERSON, ..) => invalid("only an agent has a tier and an autonomy; a person's token has scopes"),
        (AGENT, None | Some(Tier::Owner), _) => invalid("the tier is `member` or `admin`; only genesis makes an owner"),
        (AGENT, Some(tier), autonomy @ ..=agent::FULL_AUTONOMY) => Ok(Some((tier, autonomy))),
        (AGENT, ..) => invalid("the autonomy is 0, 1 or 2"),
        _ => invalid("the kind is `person` or `agent`"),
    }
}

fn new_identity(uid: u32, name: &str, bounds: Option<(Tier, u32)>, by: &str) -> Result<Identity, ControlError> {
    Ok(Identity {
        name: name.into(),
        uid,
        user: name_of(uid)?,
        kind: if bounds.is_some() { AGENT } else { PERSON }.into(),
        tier: bounds.map_or("", |(tier, _)| tier.name()).into(),
        autonomy: bounds.map_or(0, |(_, autonomy)| autonomy),
        created_unix_nano: clock::now_unix_nano(),
        created_by: by.into(),
    })
}

fn change(kind: fn(IdentityChange) -> Kind, identity: &Identity, by: &str) -> Event {
    user_event(identity.uid, kind(IdentityChange { identity: Some(identity.clone()), by: by.into() }))
}

pub(crate) fn revocation(token: &Token, by: &str) -> Event {
    user_event(token.uid, Kind::TokenRevoked(TokenChange { token: Some(token.clone()), by: by.into() }))
}

pub(crate) fn no_login() -> ControlError {
    ControlError::Unauthenticated("you are not logged in".into())
}
