//! Keeps the values of secrets current: refreshes stored OAuth tokens, and gets lent values from the run's caller.

use std::sync::Arc;

use agsh_api::proto::SupplyRequest;
use agsh_api::secret::{OAuthClient, Secret, Source};
use agsh_api::token::{Token, now_seconds};
use agsh_base::error::Context as _;
use agsh_base::text;
use bytes::Bytes;

use crate::dial::Connector;
use crate::loans::Terms;
use crate::oauth::{self, Renewed};
use crate::request::Fault;
use crate::single_flight::Cause;

/// A lent value is used for at least this long, so that one that has already expired is not asked for at each request.
const MIN_LOAN_SECONDS: i64 = 1;

fn current(secret: &Secret) -> Option<&Token> {
    match &secret.source {
        Source::Token(token) | Source::Lent(token) => Some(token),
        Source::Value(_) | Source::Credential(_) => None,
    }
}

/// Gives the secret `name` a new value, unless another request has done so since `seen` was read.
pub(crate) async fn renew(connector: &Connector, name: &str, seen: Secret, cause: Cause) -> Result<(), Fault> {
    let connector = connector.clone();
    let name = name.to_owned();
    // A task of its own, so that a client that disconnects cannot make the broker lose a new refresh token.
    let renewal = tokio::spawn(async move {
        if matches!(seen.source, Source::Lent(_)) {
            ask_caller(&connector, &name, &seen, cause).await
        } else {
            refresh_stored(&connector, &name, &seen, cause).await
        }
    });
    renewal.await.context("cannot renew a secret")?
}

async fn ask_caller(connector: &Connector, name: &str, seen: &Secret, cause: Cause) -> Result<(), Fault> {
    let loans = &connector.run.loans;
    let ask = async {
        if loans.get(name).is_some_and(|secret| current(&secret) == current(seen)) {
            loans.ask(name, None).await?;
        }
        Ok(())
    };
    loans.renewals.run(name, cause, ask).await
}

async fn refresh_stored(connector: &Connector, name: &str, seen: &Secret, cause: Cause) -> Result<(), Fault> {
    let run = &connector.run;
    let (Some(client), Some(old)) = (&seen.oauth, current(seen)) else { return Ok(()) };
    let refresh = async {
        if run.egress.secrets.of(run.uid)?.get(name).and_then(current) == Some(old) {
            let new = oauth::renew(connector, name, client, old).await?.token;
            tokio::task::block_in_place(|| run.egress.secrets.replace_token(run.uid, name, old, new))?;
        }
        Ok(())
    };
    run.egress.secrets.renewals_of(run.uid).run(name, cause, refresh).await
}

/// Takes a value from the run's caller, and refreshes it if the run has asked for that. In that case it returns the
/// token server's reply, which the caller must save. The broker keeps no lent refresh token.
pub(crate) async fn supply(connector: Connector, request: SupplyRequest) -> Result<Bytes, String> {
    let run = Arc::clone(&connector.run);
    let SupplyRequest { name, value, error, max_age_seconds, refresh, .. } = request;
    let secret = run.loans.get(&name).ok_or("the run has not been lent that secret")?;
    let mut reply = Bytes::new();
    let read = async {
        if !error.is_empty() {
            return Err(text::clip(&text::printable(&error)));
        }
        let mut token = secret.read_token(&value)?;
        if let Some(client) = &secret.oauth
            && let Some(agent) = run.loans.refreshing_client(&name).filter(|_| refresh)
        {
            // Another run, or the agent outside agsh, may have refreshed it already.
            let is_new = current(&secret).is_some_and(|last| !last.value.is_empty() && last.value != token.value);
            let mut scope = None;
            if token.is_due() || !is_new {
                let client = OAuthClient { client_id: agent.client_id, takes_json: agent.takes_json, ..client.clone() };
                token.client_secret = agent.client_secret;
                let renewed = oauth::renew(&connector, &name, &client, &token).await;
                Renewed { token, scope, reply } = renewed.map_err(|fault| fault.message().to_owned())?;
            }
            run.loans.set_terms(&name, Terms { renew_at: token.renew_at, scope });
        }
        let now = now_seconds();
        let oldest = now + i64::from(max_age_seconds);
        let renew_at = token.renew_at.map_or(oldest, |time| time.min(oldest)).max(now + MIN_LOAN_SECONDS);
        let token =
            Token { renew_at: Some(renew_at), refresh_token: String::new(), client_secret: String::new(), ..token };
        let lent = Secret { source: Source::Lent(Box::new(token.clone())), ..secret.clone() };
        run.vault().map_err(|error| error.to_string())?.check_size(&name, &lent)?;
        Ok(token)
    };
    let supplied = read.await;
    run.loans.settle(&name, supplied);
    Ok(reply)
}
