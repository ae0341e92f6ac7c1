//! The control API's methods for identities, tokens and logins.

use agsh_api::proto::{AddIdentityRequest, Identity, IssueTokenRequest, IssueTokenResponse, Token};
use futures_util::future::join_all;

use crate::control::{ControlApi, run_to_completion};
use crate::error::ControlError;
use crate::identities::logins::Session;
use crate::identities::service::Removal;
use crate::principal::{Principal, RemotePeer};

/// Returns the uid whose identities a request manages. A principal with a token is refused.
fn managed_uid(principal: &Principal, user: &str) -> Result<u32, ControlError> {
    if principal.token.is_some() {
        return Err(ControlError::Denied("no token can manage identities; use `agsh identity` on the host".into()));
    }
    principal.target_uid(user)
}

impl ControlApi {
    pub async fn genesis(&self, principal: &Principal, user: &str) -> Result<Vec<Identity>, ControlError> {
        self.0.identities.genesis(principal, managed_uid(principal, user)?).await
    }

    pub async fn add_identity(
        &self,
        principal: &Principal,
        request: AddIdentityRequest,
    ) -> Result<Identity, ControlError> {
        self.0.identities.add(principal, managed_uid(principal, &request.user)?, request).await
    }

    pub fn identities(&self, principal: &Principal, user: &str) -> Result<Vec<Identity>, ControlError> {
        self.0.identities.visible_to(managed_uid(principal, user)?)
    }

    pub async fn remove_identity(
        &self,
        principal: &Principal,
        user: &str,
        name: &str,
    ) -> Result<Identity, ControlError> {
        let uid = managed_uid(principal, user)?;
        let control = self.clone();
        let name = name.to_owned();
        let by = principal.name.clone();
        run_to_completion(async move {
            let identities = &control.0.identities;
            let Removal { identity, events, runs } = identities.remove(uid, &name, &by).await?;
            let killing = join_all(runs.iter().map(|run| control.kill_run(run, &by)));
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
        principal: &Principal,
        request: IssueTokenRequest,
    ) -> Result<IssueTokenResponse, ControlError> {
        self.0.identities.issue_token(principal, managed_uid(principal, &request.user)?, request).await
    }

    pub fn tokens(&self, principal: &Principal, user: &str) -> Result<Vec<Token>, ControlError> {
        Ok(self.0.identities.store.tokens(managed_uid(principal, user)?)?)
    }

    pub async fn revoke_token(&self, principal: &Principal, id: &str) -> Result<Token, ControlError> {
        self.0.identities.revoke_token(principal, managed_uid(principal, "")?, id).await
    }

    /// Authenticates a TCP client by the bearer token `secret`.
    pub async fn authenticate_token(&self, remote_peer: &RemotePeer, secret: &str) -> Result<Principal, ControlError> {
        self.0.identities.authenticate_token(remote_peer, secret).await
    }

    /// Authenticates a TCP client that has proved, in the TLS handshake, that it holds the certificate with
    /// `fingerprint`.
    pub async fn authenticate_certificate(
        &self,
        remote_peer: &RemotePeer,
        fingerprint: &[u8],
    ) -> Result<Principal, ControlError> {
        self.0.identities.authenticate_certificate(remote_peer, fingerprint).await
    }

    /// Completes, with the reason, once the principal's token or login has ended or their groups have changed.
    pub async fn wait_until_rights_end(&self, principal: &Principal) -> ControlError {
        self.0.identities.wait_until_rights_end(principal).await
    }

    /// Exchanges the token `secret` for a login to the board.
    pub async fn log_in(&self, remote_peer: &RemotePeer, secret: &str) -> Result<Session, ControlError> {
        self.0.identities.log_in(remote_peer, secret).await
    }

    /// Authenticates a browser by its login.
    pub async fn authenticate_login(
        &self,
        remote_peer: &RemotePeer,
        session: &Session,
    ) -> Result<Principal, ControlError> {
        self.0.identities.authenticate_login(remote_peer, session).await
    }

    /// Ends the login that the principal was authenticated with, if there is one.
    pub async fn log_out(&self, remote_peer: &RemotePeer, principal: &Principal) -> Result<(), ControlError> {
        self.0.identities.log_out(remote_peer, principal).await
    }
}
