//! The control API's methods for a user's secrets. A value can be set, but never read back.

use std::sync::Arc;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{self, RemoveSecretRequest, SecretChanged, SetSecretRequest};
use agsh_api::secret::Secret;
use agsh_base::error::Context as _;
use agsh_base::text::quoted;

use crate::control::ControlApi;
use crate::error::ControlError;
use crate::log_entry::user_event;
use crate::principal::{Principal, Scope};

impl ControlApi {
    pub fn secrets(&self, principal: &Principal, user: &str) -> Result<Vec<proto::Secret>, ControlError> {
        principal.require_scope(Scope::SecretsRead)?;
        Ok(self.0.egress.secrets.of(principal.target_uid(user)?)?.list())
    }

    pub async fn set_secret(
        &self,
        principal: &Principal,
        request: SetSecretRequest,
    ) -> Result<proto::Secret, ControlError> {
        principal.require_scope(Scope::SecretsWrite)?;
        let uid = principal.target_uid(&request.user)?;
        let wanted = request.secret.unwrap_or_default();
        if uid == 0 {
            return Err(ControlError::Invalid(
                "a run is never root's, so no run could use this secret; name its owner with --user".into(),
            ));
        }
        // Whoever binds a credential to an origin that they control can read it there.
        if !wanted.credential.is_empty() && principal.uid != 0 && principal.uid != nix::unistd::geteuid().as_raw() {
            return Err(ControlError::Denied("only root may bind one of the services' credentials; use sudo".into()));
        }
        let secret = Secret::new(&wanted, &request.value).map_err(ControlError::Invalid)?;
        self.0.egress.secrets.of(uid)?.check(&wanted.name, &secret).map_err(ControlError::Invalid)?;
        let described = secret.describe(&wanted.name);
        self.change_secret(principal, uid, described.clone(), Some(secret)).await?;
        Ok(described)
    }

    pub async fn remove_secret(&self, principal: &Principal, request: RemoveSecretRequest) -> Result<(), ControlError> {
        principal.require_scope(Scope::SecretsWrite)?;
        let uid = principal.target_uid(&request.user)?;
        let name = request.name;
        let described = self.0.egress.secrets.of(uid)?.get(&name).map(|secret| secret.describe(&name));
        let described =
            described.ok_or_else(|| ControlError::NotFound(format!("there is no secret {}", quoted(&name))))?;
        self.change_secret(principal, uid, described, None).await
    }

    /// Sets or removes a secret. The change is logged first, so that no secret is in use without an event.
    async fn change_secret(
        &self,
        principal: &Principal,
        uid: u32,
        described: proto::Secret,
        secret: Option<Secret>,
    ) -> Result<(), ControlError> {
        let proto::Secret { name, origins, .. } = described;
        let action = if secret.is_some() { "set" } else { "removed" }.into();
        let changed = SecretChanged { name: name.clone(), action, origins, by: principal.name.clone() };
        self.0.log.append(vec![user_event(uid, Kind::SecretChanged(changed))]).await?;
        let egress = Arc::clone(&self.0.egress);
        Ok(tokio::task::spawn_blocking(move || egress.secrets.put(uid, &name, secret))
            .await
            .context("cannot store the secret")??)
    }
}
