//! Logins to the board, which save a browser from storing the token.

use std::time::Instant;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{Event, Login};
use agsh_stores::identities::{LOGIN_NANOS, StoredLogin};
use agsh_sys::clock;
use subtle::ConstantTimeEq as _;

use crate::error::ControlError;
use crate::identities::service::{Identities, LOGINS_PER_MINUTE, no_login};
use crate::identities::tokens::{SECRET_BYTES, hash};
use crate::log_entry::user_event;
use crate::principal::{Principal, RemotePeer, TokenInfo};
use crate::random::random_hex;

/// The two secrets of a login, both of which are needed. A cookie alone would not do, since a browser sends it to every
/// port of a host, including a server that a run has started there.
pub struct Session {
    pub cookie: String,
    pub csrf: String,
}

fn event(kind: fn(Login) -> Kind, principal: &Principal, token_info: &TokenInfo, remote_peer: &RemotePeer) -> Event {
    let login =
        Login { by: principal.name.clone(), token_id: token_info.id.clone(), address: remote_peer.address.to_string() };
    user_event(principal.uid, kind(login))
}

impl Identities {
    pub(crate) async fn log_in(&self, remote_peer: &RemotePeer, secret: &str) -> Result<Session, ControlError> {
        let principal = self.authenticate_token(remote_peer, secret).await?;
        let token_info = principal.token.as_ref().ok_or_else(no_login)?;
        if !self.logins.try_acquire(token_info.id.clone(), Instant::now()) {
            return Err(ControlError::Exhausted(format!("a token may log in {LOGINS_PER_MINUTE} times a minute")));
        }
        let session = Session { cookie: random_hex::<SECRET_BYTES>()?, csrf: random_hex::<SECRET_BYTES>()? };
        let expires_unix_nano = token_info.expires_unix_nano.min(clock::now_unix_nano().saturating_add(LOGIN_NANOS));
        self.log.append(vec![event(Kind::LoggedIn, &principal, token_info, remote_peer)]).await?;
        let login = StoredLogin { csrf_hash: hash(&session.csrf), token_id: token_info.id.clone(), expires_unix_nano };
        self.store.add_login(&hash(&session.cookie), &login)?;
        // Adding this login may have evicted the token's oldest one.
        self.withdrawn.send_replace(());
        Ok(session)
    }

    pub(crate) async fn authenticate_login(
        &self,
        remote_peer: &RemotePeer,
        session: &Session,
    ) -> Result<Principal, ControlError> {
        let cookie = hash(&session.cookie);
        let login = self.login(&cookie)?;
        if !bool::from(login.csrf_hash.ct_eq(&hash(&session.csrf))) {
            return Err(ControlError::Denied("the CSRF token is missing or wrong; log in again".into()));
        }
        self.authenticate(remote_peer, self.store.token(&login.token_id)?, Some((cookie, login.expires_unix_nano)))
            .await
    }

    pub(crate) async fn log_out(&self, remote_peer: &RemotePeer, principal: &Principal) -> Result<(), ControlError> {
        let Some(token_info @ TokenInfo { session: Some(session), .. }) = &principal.token else { return Ok(()) };
        self.store.remove_login(session)?;
        self.log_withdrawal(vec![event(Kind::LoggedOut, principal, token_info, remote_peer)]).await
    }
}
