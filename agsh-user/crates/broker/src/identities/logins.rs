//! Logins to the board, which spare a browser from keeping the token.

use std::time::Instant;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{Event, Login};
use agsh_sys::clock;
use subtle::ConstantTimeEq as _;

use crate::control::{ControlApi, ControlError, event_of, random_hex};
use crate::identities::store::{Hash, StoredLogin};
use crate::identities::tokens::{RemotePeer, SECRET_BYTES, hash};
use crate::identities::{Identities, LOGINS_A_MINUTE};
use crate::people::{Pass, Principal};

/// A working day and then some.
pub(super) const LOGIN_NANOS: i64 = 12 * 3600 * 1_000_000_000;

/// The two secrets of a login, of which neither is any use alone. A browser sends a cookie to every port of
/// a host, and so also to a server that a run has started there.
pub struct Session {
    pub cookie: String,
    pub csrf: String,
}

fn event(kind: fn(Login) -> Kind, person: &Principal, pass: &Pass, remote_peer: &RemotePeer) -> Event {
    let login = Login { by: person.name.clone(), token_id: pass.id.clone(), address: remote_peer.address.to_string() };
    event_of(person.uid, kind(login))
}

fn no_login() -> ControlError {
    ControlError::Unauthenticated("you are not logged in".into())
}

impl Identities {
    pub(super) fn login(&self, hash: &Hash) -> Result<StoredLogin, ControlError> {
        self.store.login(hash)?.ok_or_else(no_login)
    }
}

impl ControlApi {
    pub async fn log_in(&self, remote_peer: &RemotePeer, secret: &str) -> Result<Session, ControlError> {
        let (identities, person) = (&self.0.identities, self.bearer(remote_peer, secret).await?);
        let pass = person.token.as_ref().ok_or_else(no_login)?;
        if !identities.logins.admits(pass.id.clone(), Instant::now()) {
            return Err(ControlError::Exhausted(format!("a token may log in {LOGINS_A_MINUTE} times a minute")));
        }
        let session = Session { cookie: random_hex::<SECRET_BYTES>()?, csrf: random_hex::<SECRET_BYTES>()? };
        let expires_unix_nano = pass.expires_unix_nano.min(clock::now_unix_nano().saturating_add(LOGIN_NANOS));
        self.0.log.append(vec![event(Kind::LoggedIn, &person, pass, remote_peer)]).await?;
        let login = StoredLogin { csrf_hash: hash(&session.csrf), token_id: pass.id.clone(), expires_unix_nano };
        identities.store.add_login(&hash(&session.cookie), &login)?;
        // The token's oldest login may have made room for this one.
        identities.withdrawn.send_replace(());
        Ok(session)
    }

    /// The person whose login `session` is.
    pub async fn logged_in(&self, remote_peer: &RemotePeer, session: &Session) -> Result<Principal, ControlError> {
        let (identities, cookie) = (&self.0.identities, hash(&session.cookie));
        let login = identities.login(&cookie)?;
        if !bool::from(login.csrf_hash.ct_eq(&hash(&session.csrf))) {
            return Err(ControlError::Denied("the CSRF token is missing or wrong; log in again".into()));
        }
        self.admit(remote_peer, identities.store.token(&login.token_id)?, Some((cookie, login.expires_unix_nano))).await
    }

    /// Ends the person's login, if that is how they came in.
    pub async fn log_out(&self, remote_peer: &RemotePeer, person: &Principal) -> Result<(), ControlError> {
        let Some(pass @ Pass { session: Some(session), .. }) = &person.token else { return Ok(()) };
        self.0.identities.store.remove_login(session)?;
        self.log_withdrawal(vec![event(Kind::LoggedOut, person, pass, remote_peer)]).await
    }
}
