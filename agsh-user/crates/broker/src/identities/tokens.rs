//! Issues and revokes tokens, and authenticates their holders.

use std::time::{Duration, Instant};

use agsh_api::constants::TOKEN_PREFIX;
use agsh_api::proto::event::Kind;
use agsh_api::proto::{IssueTokenRequest, IssueTokenResponse, Token, TokenChange, TokenRefused};
use agsh_api::render;
use agsh_base::hash::sha256;
use agsh_base::text::quoted;
use agsh_stores::identities::{Hash, VALID};
use agsh_sys::clock;

use crate::error::ControlError;
use crate::identities::service::{AGENT, Identities, PERSON, revocation};
use crate::log_entry::user_event;
use crate::principal::{Principal, RemotePeer, Scope, TokenInfo, name_of};
use crate::random::random_hex;

const DAY_SECONDS: u64 = 86_400;
/// The longest lifetime of a token, so that a forgotten one still expires.
const MAX_DAYS: u64 = 366;
/// Bounds what one user can make the broker store.
const VALID_TOKENS_PER_USER: usize = 256;
/// How often an open stream rechecks its principal's groups. Nothing notifies the broker when a user leaves a group.
const GROUP_POLL_INTERVAL: Duration = Duration::from_secs(30);
const BOARD_SCOPES: [Scope; 7] = [
    Scope::RunsRead,
    Scope::RunsControl,
    Scope::EventsRead,
    Scope::RequestsRead,
    Scope::RequestsDecide,
    Scope::Chat,
    Scope::ChangesRead,
];
pub(crate) const SECRET_BYTES: usize = 32;

pub(crate) fn hash(secret: &str) -> Hash {
    sha256(&[secret.as_bytes()])
}

/// Returns the stored hash of a client certificate. A certificate is public, so no bearer secret may hash to the same
/// value. The prefix 0xff ensures that, as it never occurs in UTF-8.
fn hash_of_certificate(fingerprint: &[u8]) -> Hash {
    sha256(&[&[0xff], fingerprint])
}

fn scopes_for(kind: &str, names: &[String]) -> Result<Vec<String>, ControlError> {
    let suits = |scope: &Scope| (*scope == Scope::VerbsCall) == (kind == AGENT);
    let parse = |name: &String| {
        Scope::parse(name).filter(suits).ok_or_else(|| {
            let known: Vec<_> = Scope::ALL.iter().filter(|(scope, _)| suits(scope)).map(|(_, name)| *name).collect();
            ControlError::Invalid(format!(
                "{} is no scope for this {kind}; choose from {}",
                quoted(name),
                known.join(", ")
            ))
        })
    };
    let mut scopes = match names {
        [] if kind == AGENT => vec![Scope::VerbsCall],
        [] => BOARD_SCOPES.into(),
        _ => names.iter().map(parse).collect::<Result<_, _>>()?,
    };
    scopes.sort();
    scopes.dedup();
    Ok(scopes.into_iter().map(|scope| scope.name().into()).collect())
}

/// Returns `token` if it exists, is neither expired nor revoked, and still belongs to the same user.
pub(crate) fn require_valid(token: Option<&Token>) -> Result<&Token, ControlError> {
    let why = match token {
        None => "agsh does not know this token".into(),
        Some(token) if token.status != VALID => format!("this token is {}", token.status),
        // The uid may have been reassigned to another user.
        Some(token) if name_of(token.uid)? != token.user => "this token's user is gone".into(),
        Some(token) => return Ok(token),
    };
    Err(ControlError::Unauthenticated(format!("{why}; `agsh identity token` issues one")))
}

/// Returns the principal that holds `token`. If they came with a login, `login` has its hash and its expiry time.
pub(crate) fn principal_of(token: Option<&Token>, login: Option<(Hash, i64)>) -> Result<Principal, ControlError> {
    let token = require_valid(token)?;
    if token.kind != PERSON {
        return Err(ControlError::Denied("this door is for people, and that is an agent's token".into()));
    }
    let token_info = TokenInfo {
        id: token.id.clone(),
        scopes: token.scopes.iter().filter_map(|name| Scope::parse(name)).collect(),
        expires_unix_nano: login.map_or(token.expires_unix_nano, |(_, end)| end),
        session: login.map(|(hash, _)| hash),
    };
    Ok(Principal::with_token(token_info, token.uid, render::qualified_name(&token.user, &token.identity)))
}

impl Identities {
    /// Checks that `principal` may give a token of this `kind` to the certificate with `fingerprint`, and returns the
    /// hash to store it under.
    fn unused_certificate_hash(
        &self,
        principal: &Principal,
        kind: &str,
        fingerprint: &[u8],
    ) -> Result<Hash, ControlError> {
        // Otherwise a user could claim someone else's certificate, and its holder's requests would then act as that
        // user.
        if ![0, nix::unistd::geteuid().as_raw()].contains(&principal.uid) {
            return Err(ControlError::Denied(
                "only root can give a token to a certificate; use sudo and --user".into(),
            ));
        }
        if kind != PERSON || fingerprint.len() != size_of::<Hash>() {
            return Err(ControlError::Invalid("a certificate stands for a person, and is named by its SHA-256".into()));
        }
        let hash = hash_of_certificate(fingerprint);
        match self.store.token_with(&hash)?.filter(|token| token.status == VALID) {
            Some(token) => {
                Err(ControlError::Conflict(format!("that certificate holds the token {}; revoke it first", token.id)))
            }
            None => Ok(hash),
        }
    }

    /// Authenticates the token or login again, and returns the principal as it would be at present.
    fn reauthenticate(&self, token_info: &TokenInfo) -> Result<Principal, ControlError> {
        let login = match token_info.session {
            Some(hash) => self.login(&hash).map(|login| Some((hash, login.expires_unix_nano))),
            None => Ok(None),
        };
        principal_of(self.store.token(&token_info.id)?.as_ref(), login?)
    }

    pub(crate) async fn issue_token(
        &self,
        principal: &Principal,
        uid: u32,
        request: IssueTokenRequest,
    ) -> Result<IssueTokenResponse, ControlError> {
        let seconds = if request.seconds == 0 { DAY_SECONDS } else { request.seconds };
        if seconds > MAX_DAYS * DAY_SECONDS {
            return Err(ControlError::Invalid(format!("a token can last at most {MAX_DAYS} days")));
        }
        let _guard = self.write_lock.lock().await;
        let kind =
            if request.identity.is_empty() { PERSON.into() } else { self.find_owned(uid, &request.identity)?.kind };
        if self.store.tokens(uid)?.iter().filter(|token| token.status == VALID).count() >= VALID_TOKENS_PER_USER {
            return Err(ControlError::Exhausted(format!("a user may have {VALID_TOKENS_PER_USER} tokens; revoke one")));
        }
        let id = random_hex::<6>()?;
        let now = clock::now_unix_nano();
        let (secret, hash) = if request.certificate_sha256.is_empty() {
            let secret = format!("{TOKEN_PREFIX}{kind}_{id}_{}", random_hex::<SECRET_BYTES>()?);
            (secret.clone(), hash(&secret))
        } else {
            (String::new(), self.unused_certificate_hash(principal, &kind, &request.certificate_sha256)?)
        };
        let token = Token {
            id,
            uid,
            user: name_of(uid)?,
            identity: request.identity,
            scopes: scopes_for(&kind, &request.scopes)?,
            kind,
            issued_unix_nano: now,
            expires_unix_nano: now.saturating_add_unsigned(seconds * 1_000_000_000),
            status: VALID.into(),
        };
        let issued = TokenChange { token: Some(token.clone()), by: principal.name.clone() };
        self.log.append(vec![user_event(uid, Kind::TokenIssued(issued))]).await?;
        self.store.add_token(&token, &hash)?;
        Ok(IssueTokenResponse { token: Some(token), secret })
    }

    /// Revokes a token of `uid`, or of any user if `uid` is root.
    pub(crate) async fn revoke_token(&self, principal: &Principal, uid: u32, id: &str) -> Result<Token, ControlError> {
        let store = &self.store;
        // The error does not repeat the id, in case the caller passed the whole token by mistake.
        let token = store.token(id)?.filter(|token| uid == 0 || token.uid == uid);
        let token = token.ok_or_else(|| ControlError::NotFound("you have no token with that id".into()))?;
        let Some(token) = store.revoke(id)? else { return Ok(token) };
        self.log_withdrawal(vec![revocation(&token, &principal.name)]).await?;
        Ok(token)
    }

    pub(crate) async fn authenticate_token(
        &self,
        remote_peer: &RemotePeer,
        secret: &str,
    ) -> Result<Principal, ControlError> {
        self.authenticate(remote_peer, self.store.token_with(&hash(secret))?, None).await
    }

    pub(crate) async fn authenticate_certificate(
        &self,
        remote_peer: &RemotePeer,
        fingerprint: &[u8],
    ) -> Result<Principal, ControlError> {
        self.authenticate(remote_peer, self.store.token_with(&hash_of_certificate(fingerprint))?, None).await
    }

    /// Returns the principal for `token`, or logs why the peer is refused.
    pub(crate) async fn authenticate(
        &self,
        remote_peer: &RemotePeer,
        token: Option<Token>,
        login: Option<(Hash, i64)>,
    ) -> Result<Principal, ControlError> {
        let principal = match &remote_peer.denial_reason {
            Some(why) => Err(ControlError::Denied(why.clone())),
            None => principal_of(token.as_ref(), login),
        };
        if let Err(why) = &principal {
            self.log_refusal(token, why, remote_peer.address.to_string()).await;
        }
        principal
    }

    pub(crate) async fn log_refusal(&self, token: Option<Token>, why: &ControlError, address: String) {
        let Token { id, uid, .. } = token.unwrap_or_default();
        if self.refusals.try_acquire(id.clone(), Instant::now()) {
            let refused = TokenRefused { token_id: id, reason: why.to_string(), address };
            // The caller is refused even if this write fails.
            let _ = self.log.append(vec![user_event(uid, Kind::TokenRefused(refused))]).await;
        }
    }

    /// Completes, with the reason, once authenticating `principal` again would fail or give different rights.
    pub(crate) async fn wait_until_rights_end(&self, principal: &Principal) -> ControlError {
        let Some(token_info) = &principal.token else { return std::future::pending().await };
        let mut withdrawn = self.withdrawn.subscribe();
        loop {
            match self.reauthenticate(token_info) {
                Ok(now) if now == *principal => {}
                Ok(_) => return ControlError::Unavailable("your groups have changed; ask again".into()),
                Err(why) => return why,
            }
            let left = u64::try_from(token_info.expires_unix_nano - clock::now_unix_nano()).unwrap_or(0);
            let _ =
                tokio::time::timeout(Duration::from_nanos(left).min(GROUP_POLL_INTERVAL), withdrawn.changed()).await;
        }
    }
}
