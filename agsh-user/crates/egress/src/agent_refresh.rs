//! Answers an agent's request to refresh a login that is lent to its run.
//!
//! The agent sends a placeholder for the refresh token. The broker makes a request of its own with the real one, and the
//! run's caller saves the new tokens. The agent gets placeholders again.

use agsh_api::token::{MAX_JSON_BYTES, now_seconds};
use agsh_base::error::Context as _;
use agsh_policy::http::placeholder;
use bytes::Bytes;
use http_body_util::{BodyExt as _, Full};
use hyper::Response;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use serde_json::{Value, json};

use crate::dial::Connector;
use crate::loans::AgentClient;
use crate::outgoing::Outgoing;
use crate::request::{Body, Fault, read_whole};
use crate::request_log::log_request;
use crate::single_flight::Cause;

/// The lifetime that the agent is told, if the token server named none.
const ASSUMED_SECONDS: i64 = 3600;
/// The shortest lifetime that it is told, so that it does not ask again at once.
const MIN_SECONDS: i64 = 60;

/// Answers a request for a token URL, at which the lent secrets `logins` are refreshed. Any other request to that URL
/// is refused, since its reply could hold a token.
pub(crate) async fn answer(
    connector: &Connector,
    mut outgoing: Outgoing,
    logins: Vec<String>,
) -> Result<Response<Body>, Fault> {
    let run = &connector.run;
    let body = read_whole(std::mem::take(&mut outgoing.body), MAX_JSON_BYTES).await.unwrap_or_default();
    let json = serde_json::from_slice::<Value>(&body).ok();
    let takes_json = json.is_some();
    let fields = json.unwrap_or_else(|| url::form_urlencoded::parse(&body).collect());
    let field = |name: &str| fields[name].as_str().unwrap_or_default().to_owned();
    let check = || {
        outgoing.authorize(&*run.evaluator()?, &*run.vault()?)?;
        let advice = "A run may only refresh the login that it was started with. Log in outside the run.";
        let login = logins.into_iter().find(|name| field("refresh_token") == placeholder(name));
        login.ok_or_else(|| outgoing.refuse(agsh_api::rules::BUILT_IN.into(), advice))
    };
    let name = match check() {
        Ok(name) => name,
        Err(fault) => {
            log_request(run, &outgoing.method, &outgoing.target, outgoing.via, Err(&fault)).await?;
            return Err(fault);
        }
    };

    // The agent's scope is not passed on. With a narrower one, a run could spoil the user's real login.
    let client = AgentClient { client_id: field("client_id"), client_secret: field("client_secret"), takes_json };
    let (loans, login) = (std::sync::Arc::clone(&run.loans), name.clone());
    // A task of its own, so that a client that disconnects does not let a second refresh overtake this one.
    let refresh =
        tokio::spawn(
            async move { loans.renewals.run(&login, Cause::Requested, loans.ask(&login, Some(client))).await },
        );
    refresh.await.context("cannot refresh a login")??;

    let terms = run.loans.terms(&name);
    let mut granted = json!({
        "access_token": placeholder(&name),
        "refresh_token": placeholder(&name),
        "token_type": "Bearer",
        "expires_in": terms.renew_at.map_or(ASSUMED_SECONDS, |time| time - now_seconds()).max(MIN_SECONDS),
    });
    if let Some(scope) = terms.scope.as_deref().or(fields["scope"].as_str()) {
        granted["scope"] = scope.into();
    }
    let mut response = Response::new(Full::new(Bytes::from(granted.to_string())).map_err(Into::into).boxed());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    Ok(response)
}
