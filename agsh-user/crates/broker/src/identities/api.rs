//! The control API's methods for identities, tokens and logins.

use agsh_api::proto::{AddIdentityRequest, Identity, IssueTokenRequest, IssueTokenResponse, Token};
use futures_util::future::join_all;

use crate::control::{ControlApi, to_the_end};
use crate::error::ControlError;
use crate::identities::logins::Session;
use crate::identities::service::Removal;
use crate::principal::{Principal, RemotePeer};

/// Whose identities a request is about.
fn subject(person: &Principal, user: &str) -> Result<u32, ControlError> {
    if person.token.is_some() {
        return Err(ControlError::Denied("no token can manage identities; use `agsh identity` on the host".into()));
    }
    person.user_named(user)
}

impl ControlApi {
    pub async fn genesis(&self, person: &Principal, user: &str) -> Result<Vec<Identity>, ControlError> {
        self.0.identities.genesis(person, subject(person, user)?).await
    }

    pub async fn add_identity(
        &self,
        person: &Principal,
        request: AddIdentityRequest,
    ) -> Result<Identity, ControlError> {
        self.0.identities.add(person, subject(person, &request.user)?, request).await
    }

    pub fn identities(&self, person: &Principal, user: &str) -> Result<Vec<Identity>, ControlError> {
        self.0.identities.visible_to(subject(person, user)?)
    }

    pub async fn remove_identity(&self, person: &Principal, user: &str, name: &str) -> Result<Identity, ControlError> {
        let uid = subject(person, user)?;
        let control = self.clone();
        let name = name.to_owned();
        let by = person.name.clone();
        to_the_end(async move {
            let identities = &control.0.identities;
            let Removal { identity, events, runs } = identities.remove(uid, &name, &by).await?;
            let killing = join_all(runs.iter().map(|run| control.end(run, &by)));
            let (logged, killed) = tokio::join!(biased; identities.log_withdrawal(events), killing);
            for result in killed {
                result?;
            }
            logged?;
            Ok(identity)
        })
        .await
    }

    pub async fn issue_token(
        &self,
        person: &Principal,
        request: IssueTokenRequest,
    ) -> Result<IssueTokenResponse, ControlError> {
        self.0.identities.issue_token(person, subject(person, &request.user)?, request).await
    }

    pub fn tokens(&self, person: &Principal, user: &str) -> Result<Vec<Token>, ControlError> {
        Ok(self.0.identities.store.tokens(subject(person, user)?)?)
    }

    pub async fn revoke_token(&self, person: &Principal, id: &str) -> Result<Token, ControlError> {
        self.0.identities.revoke_token(person, subject(person, "")?, id).await
    }

    /// Authenticates a TCP client by the bearer token `secret`.
    pub async fn bearer(&self, remote_peer: &RemotePeer, secret: &str) -> Result<Principal, ControlError> {
        self.0.identities.bearer(remote_peer, secret).await
    }

    /// Authenticates a TCP client that has proved, in the TLS handshake, that it holds the certificate with
    /// `fingerprint`.
    pub async fn certified(&self, remote_peer: &RemotePeer, fingerprint: &[u8]) -> Result<Principal, ControlError> {
        self.0.identities.certified(remote_peer, fingerprint).await
    }

    /// Completes, with the reason, once the principal's token or login has ended or their groups have changed.
    pub async fn lapsed(&self, person: &Principal) -> ControlError {
        self.0.identities.lapsed(person).await
    }

    /// Exchanges the token `secret` for a login to the board.
    pub async fn log_in(&self, remote_peer: &RemotePeer, secret: &str) -> Result<Session, ControlError> {
        self.0.identities.log_in(remote_peer, secret).await
    }

    /// Authenticates a browser by its login.
    pub async fn logged_in(&self, remote_peer: &RemotePeer, session: &Session) -> Result<Principal, ControlError> {
        self.0.identities.logged_in(remote_peer, session).await
    }

    /// Ends the login that the principal was authenticated with, if there is one.
    pub async fn log_out(&self, remote_peer: &RemotePeer, person: &Principal) -> Result<(), ControlError> {
        self.0.identities.log_out(remote_peer, person).await
    }
}
