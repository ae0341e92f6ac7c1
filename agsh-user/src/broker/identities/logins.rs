//! Logins to the board, which spare a browser from keeping the token.

use std::time::Instant;

use subtle::ConstantTimeEq as _;

use super::store::{Hash, StoredLogin};
use super::tokens::{SECRET_BYTES, Visitor, hash};
use super::{Identities, LOGINS_A_MINUTE};
use crate::broker::control::{Control, ControlError, Pass, Person, event_of, random_hex};
use crate::proto::event::Kind;
use crate::proto::{self, Event, Login};

/// A working day and then some.
pub(super) const LOGIN_NANOS: i64 = 12 * 3600 * 1_000_000_000;

/// The two secrets of a login, of which neither is any use alone. A browser sends a cookie to every port of
/// a host, and so also to a server that a run has started there.
pub struct Session {
    pub cookie: String,
    pub csrf: String,
}

fn event(kind: fn(Login) -> Kind, person: &Person, pass: &Pass, visitor: &Visitor) -> Event {
    let login = Login { by: person.name.clone(), token_id: pass.id.clone(), address: visitor.address.to_string() };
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

impl Control {
    pub async fn log_in(&self, visitor: &Visitor, secret: &str) -> Result<Session, ControlError> {
        let (identities, person) = (&self.0.identities, self.bearer(visitor, secret).await?);
        let pass = person.token.as_ref().ok_or_else(no_login)?;
        if !identities.logins.admits(pass.id.clone(), Instant::now()) {
            return Err(ControlError::Exhausted(format!("a token may log in {LOGINS_A_MINUTE} times a minute")));
        }
        let session = Session { cookie: random_hex::<SECRET_BYTES>()?, csrf: random_hex::<SECRET_BYTES>()? };
        let expires_unix_nano = pass.expires_unix_nano.min(proto::now_unix_nano().saturating_add(LOGIN_NANOS));
        self.0.log.append(vec![event(Kind::LoggedIn, &person, pass, visitor)]).await?;
        let login = StoredLogin { csrf_hash: hash(&session.csrf), token_id: pass.id.clone(), expires_unix_nano };
        identities.store.add_login(&hash(&session.cookie), &login)?;
        // The token's oldest login may have made room for this one.
        identities.withdrawn.send_replace(());
        Ok(session)
    }

    /// The person whose login `session` is.
    pub async fn logged_in(&self, visitor: &Visitor, session: &Session) -> Result<Person, ControlError> {
        let (identities, cookie) = (&self.0.identities, hash(&session.cookie));
        let login = identities.login(&cookie)?;
        if !bool::from(login.csrf_hash.ct_eq(&hash(&session.csrf))) {
            return Err(ControlError::Denied("the CSRF token is missing or wrong; log in again".into()));
        }
        self.admit(visitor, identities.store.token(&login.token_id)?, Some((cookie, login.expires_unix_nano))).await
    }

    /// Ends the person's login, if that is how they came in.
    pub async fn log_out(&self, visitor: &Visitor, person: &Person) -> Result<(), ControlError> {
        let Some(pass @ Pass { session: Some(session), .. }) = &person.token else { return Ok(()) };
        self.0.identities.store.remove_login(session)?;
        self.log_withdrawal(vec![event(Kind::LoggedOut, person, pass, visitor)]).await
    }
}
