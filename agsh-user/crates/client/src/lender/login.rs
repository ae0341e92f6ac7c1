//! Supplies the broker with one of the user's existing logins, and saves it when it has been refreshed.

use agsh_agents::Login;
use agsh_api::proto::secrets_client::SecretsClient;
use agsh_api::proto::{self, SupplyRequest};
use agsh_base::error::describe;
use agsh_base::output::print_error;
use serde_json::json;
use tonic::transport::Channel;

use crate::connection;

/// How long a value is used before its file is read again. A server's 401 has it read at once.
const MAX_AGE_SECONDS: u32 = 300;

pub(crate) fn describe_secret(login: &Login) -> proto::Secret {
    proto::Secret {
        name: login.name.clone(),
        origins: login.origins.iter().map(ToString::to_string).collect(),
        header: login.header.clone(),
        scheme: if login.header.is_empty() { "bearer" } else { "raw" }.into(),
        token_url: login.token_url.clone(),
        ..proto::Secret::default()
    }
}

/// Completes `request` with the login's value and sends it. Do not cancel this future, since the only copy of a new
/// refresh token may be on its way here.
pub(crate) async fn supply(
    broker: &mut SecretsClient<Channel>,
    login: &Login,
    mut request: SupplyRequest,
) -> anyhow::Result<()> {
    request.max_age_seconds = MAX_AGE_SECONDS;
    let mut lock = None;
    let mut read = || {
        if login.token_url.is_empty() {
            return login.value();
        }
        let mut tokens = json!({});
        if request.refresh {
            lock = Some(login.lock()?);
            let (refresh_token, expires_at) = login.refresh_token()?;
            tokens = json!({ "refresh_token": refresh_token, "expires_at": expires_at });
        }
        tokens["access_token"] = login.value()?.into();
        Ok(tokens.to_string())
    };
    match read() {
        Ok(value) => request.value = value.into(),
        Err(error) => request.error = describe(error.as_ref()),
    }
    let refreshed = connection::into_result(broker.supply(request).await)?.refreshed;
    if !refreshed.is_empty()
        && let Err(error) = login.save(&refreshed)
    {
        let cause = describe(error.as_ref());
        print_error(&format!("the refreshed login `{}` is lost, so log in again: {cause}", login.name));
    }
    Ok(())
}
