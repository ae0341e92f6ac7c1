//! Logs the decision on each HTTP request, before it is sent.

use std::sync::Arc;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{HttpRequest, PLAIN_CONNECTION};
use agsh_base::error::{Context as _, Error};
use agsh_policy::http::parse_method;
use agsh_policy::{HttpRule, Target};
use hyper::Method;

use crate::context::RunContext;
use crate::request::{Fault, Via};

/// Logs the decision on a request, and returns the request's id. For an allowed request, `verdict` has the rule and
/// whether a secret was added, or `None` if the sandbox allowed it as a plain connection.
pub(crate) async fn log_request(
    run: &Arc<RunContext>,
    method: &Method,
    target: &Target,
    via: Via,
    verdict: Result<Option<(&HttpRule, bool)>, &Fault>,
) -> Result<String, Error> {
    let request_id = format!("{:016x}", getrandom::u64().context("cannot name the request")?);
    let mut event =
        HttpRequest { request_id: request_id.clone(), url: target.to_string(), ..request_event(method, via) };
    match verdict {
        Ok(Some((rule, with_secret))) => {
            event.rule = rule.cite();
            if with_secret {
                event.secret = rule.secret().unwrap_or_default().into();
            }
        }
        Ok(None) => event.rule = PLAIN_CONNECTION.into(),
        Err(fault) => {
            (event.denial, event.error) = run.explain(fault, "request", via);
            event.quiet = matches!(fault, Fault::Denied(decision) if decision.quiet);
        }
    }
    run.log(Kind::HttpRequest(event)).await?;
    Ok(request_id)
}

/// Logs a proxy request that has no valid URL to check, and returns the fault to answer it with.
pub(crate) async fn refuse_malformed(run: &Arc<RunContext>, method: &Method, error: String) -> Fault {
    let _permit = match run.acquire_permit() {
        Ok(permit) => permit,
        Err(fault) => return fault,
    };
    let event = HttpRequest { error: error.clone(), ..request_event(method, Via::Proxy) };
    match run.log(Kind::HttpRequest(event)).await {
        Ok(()) => Fault::Invalid(error),
        Err(log_error) => log_error.into(),
    }
}

fn request_event(method: &Method, via: Via) -> HttpRequest {
    HttpRequest {
        method: parse_method(method.as_str(), false).unwrap_or_else(|_| method.as_str().chars().take(16).collect()),
        via: via.name().into(),
        ..HttpRequest::default()
    }
}
