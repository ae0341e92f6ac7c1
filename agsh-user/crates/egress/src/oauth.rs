//! Gets a new OAuth access token (RFC 6749), with a refresh token or with the client's own credentials.

use std::sync::Arc;
use std::time::{Duration, Instant};

use agsh_api::proto::HttpResponse;
use agsh_api::proto::event::Kind;
use agsh_api::secret::OAuthClient;
use agsh_api::token::{MAX_JSON_BYTES, Token};
use agsh_base::error::Error;
use agsh_policy::{HttpRule, HttpRuleSpec, SealedManifest, Target};
use bytes::Bytes;
use http_body_util::{BodyExt as _, Full, Limited};
use hyper::header::{ACCEPT, CONTENT_TYPE, HOST, USER_AGENT};
use hyper::{Method, Request, StatusCode};
use serde_json::Value;

use crate::connection::Pool;
use crate::dial::Connector;
use crate::request::{Body, Fault, Via};
use crate::request_log::log_request;
use crate::shared;

const TIMEOUT: Duration = Duration::from_secs(45);
/// The longest error code of a token server that a message repeats.
const MAX_CODE_BYTES: usize = 48;

pub(crate) struct Renewed {
    pub token: Token,
    pub scope: Option<String>,
    /// The server's reply, which may have further fields.
    pub reply: Bytes,
}

/// Renews the secret `name`. The run never sees this request or its reply, but it is checked against the run's denies
/// and is logged under the run. The server may invalidate the old refresh token, so do not cancel this future.
pub(crate) async fn renew(
    connector: &Connector,
    name: &str,
    client: &OAuthClient,
    old: &Token,
) -> Result<Renewed, Fault> {
    let failed = |problem: &str| Fault::Failed(format!("cannot refresh the secret `{name}`: {problem}"));
    if old.refresh_token.is_empty() && old.client_secret.is_empty() {
        return Err(failed("it has no refresh token"));
    }
    let (status, reply) = match post(connector, name, client, old).await {
        Ok(answer) => answer,
        Err(denied @ Fault::Denied(_)) => return Err(denied),
        Err(fault) => return Err(failed(fault.message())),
    };
    // Some servers report an error with the status 200.
    let new = if status.is_success() {
        Token::from_json(&reply).map_err(|problem| failed(&problem))?
    } else {
        Token::default()
    };
    if new.value.is_empty() {
        return Err(failed(&format!(
            "the token server answered {status}{}; log in again outside the run",
            error_code(&reply)
        )));
    }
    let refresh_token =
        if new.refresh_token.is_empty() { old.refresh_token.clone() } else { new.refresh_token.clone() };
    let token = Token { refresh_token, client_secret: old.client_secret.clone(), ..new };
    let fields: Value = serde_json::from_slice(&reply).unwrap_or_default();
    let has_no_token = |scope: &&str| !token.secret_parts().iter().any(|part| !part.is_empty() && scope.contains(part));
    let scope = fields["scope"].as_str().filter(has_no_token).map(Into::into);
    Ok(Renewed { token, scope, reply })
}

/// Returns the standard error code of a reply, for a message. The rest of the reply could quote a token.
fn error_code(reply: &[u8]) -> String {
    let reply: Value = serde_json::from_slice(reply).unwrap_or_default();
    let is_code = |code: &&str| {
        code.len() <= MAX_CODE_BYTES && code.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_')
    };
    reply["error"].as_str().filter(is_code).map(|code| format!(" ({code})")).unwrap_or_default()
}

async fn post(
    connector: &Connector,
    name: &str,
    client: &OAuthClient,
    old: &Token,
) -> Result<(StatusCode, Bytes), Fault> {
    let run = &connector.run;
    let evaluator = run.evaluator()?;
    let target = Target::parse(&client.token_url).map_err(Fault::Invalid)?;
    let rule = rule_for(evaluator.sealed(), name, &target)?;
    let pool = Pool::default();
    let route = match evaluator.check_host(&target.origin) {
        Ok(()) => connector.route(&evaluator, &rule, &target.origin, &pool, Via::Refresh).await,
        Err(denial) => Err(Fault::Denied(denial)),
    };
    let verdict = route.as_ref().map(|_| Some((&rule, true)));
    let request_id = log_request(run, &Method::POST, &target, Via::Refresh, verdict).await?;
    let route = route?;

    let started = Instant::now();
    let mut event =
        HttpResponse { request_id, method: "POST".into(), url: target.to_string(), ..HttpResponse::default() };
    let exchange = async {
        let mut upstream = connector.connect(&target.origin, route, &pool).await?;
        event.address = upstream.address.to_string();
        let (reply, body) =
            upstream.connection.send(&target.origin, request(client, old, &target)?).await?.into_parts();
        event.status = reply.status.as_u16().into();
        let body = Limited::new(body, MAX_JSON_BYTES).collect().await;
        let body = body.map_err(|_| Error::new(format!("the reply is over {MAX_JSON_BYTES} bytes, or broke off")))?;
        Ok((reply.status, body.to_bytes()))
    };
    let timed_out = |_| Err(Fault::TimedOut(format!("the token server did not answer in {} s", TIMEOUT.as_secs())));
    let answer = tokio::time::timeout(TIMEOUT, exchange).await.unwrap_or_else(timed_out);
    event.error = answer.as_ref().err().map(Fault::message).unwrap_or_default().into();
    event.duration_nanos = started.elapsed().as_nanos().try_into().unwrap_or(u64::MAX);
    // The new tokens must be kept even if the log cannot be written.
    let _ = Arc::clone(run).log(Kind::HttpResponse(event)).await;
    answer
}

/// Returns the rule under which the request is made. The token server may be on any private network that a rule for the
/// secret names.
fn rule_for(sealed: &SealedManifest, name: &str, target: &Target) -> Result<HttpRule, Fault> {
    let rules = sealed.requests_of_all_sandboxes();
    let widest = rules.filter(|rule| rule.secret() == Some(name)).max_by_key(|rule| rule.written.addresses.len());
    HttpRule::try_from(HttpRuleSpec {
        origin: format!("the secret {name}"),
        url: target.as_rule(),
        methods: vec!["POST".into()],
        secret: Some(name.into()),
        addresses: widest.map(|rule| rule.written.addresses.clone()).unwrap_or_default(),
        ..HttpRuleSpec::default()
    })
    .map_err(Fault::Invalid)
}

fn request(client: &OAuthClient, old: &Token, target: &Target) -> Result<Request<Body>, Fault> {
    let fields = [
        ("grant_type", if old.refresh_token.is_empty() { "client_credentials" } else { "refresh_token" }),
        ("refresh_token", &old.refresh_token),
        ("client_id", &client.client_id),
        ("client_secret", &old.client_secret),
        ("scope", &client.scope),
    ];
    let fields = fields.into_iter().filter(|(_, value)| !value.is_empty());
    let (content_type, body) = if client.takes_json {
        ("application/json", fields.collect::<Value>().to_string())
    } else {
        let form = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
        ("application/x-www-form-urlencoded", form)
    };
    Request::post(target.path_and_query())
        .header(HOST, target.origin.authority())
        .header(CONTENT_TYPE, content_type)
        .header(ACCEPT, "application/json")
        .header(USER_AGENT, shared::USER_AGENT)
        .body(Full::new(Bytes::from(body)).map_err(Into::into).boxed())
        .map_err(|error| Fault::Invalid(format!("the token URL cannot be sent: {error}")))
}
