//! Sends an HTTP request from a verb, the proxy or the model gateway. Each is checked, logged, given its secret and
//! then sent.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{HttpRequest, PLAIN_CONNECTION};
use agsh_base::error::{Context as _, Error};
use agsh_policy::http::parse_method;
use agsh_policy::{HttpRule, Target};
use bytes::Bytes;
use http_body_util::BodyExt as _;
use hyper::body::{Body as _, Frame};
use hyper::header::{ACCEPT_ENCODING, ACCEPT_RANGES, CONNECTION, HeaderName, HeaderValue, IF_RANGE, RANGE};
use hyper::{Method, Response, StatusCode};

use crate::connection::Pool;
use crate::context::RunContext;
use crate::dial::{Connector, Route};
use crate::outgoing::Outgoing;
use crate::reply::RequestTracker;
use crate::request::{Body, Fault, Via, unless_idle};
use crate::{grpc, websocket};

/// Sends one run's HTTP requests.
pub(crate) struct HttpClient {
    pub run: Arc<RunContext>,
    pub connector: Connector,
}

impl HttpClient {
    /// Checks, logs and sends one request, and returns the scrubbed reply. `pool` has the client's connections.
    pub(super) async fn exchange(&self, mut outgoing: Outgoing, pool: &Pool) -> Result<Response<Body>, Fault> {
        let permit = self.run.acquire_permit()?;
        let evaluator = self.run.evaluator()?;
        let vault = self.run.vault()?;
        let checked = async {
            let (rule, secret) = outgoing.authorize(&evaluator, &vault)?;
            let header = secret.map(|secret| vault.header(secret)).transpose()?;
            let origin = &outgoing.target.origin;
            let route = self.connector.route(&evaluator, rule, origin, pool, outgoing.via).await?;
            Ok((rule, header, route))
        };
        let checked = checked.await;
        let verdict = checked.as_ref().map(|(rule, header, _)| Some((*rule, header.is_some())));
        let request_id = self.log_request(&outgoing.method, &outgoing.target, outgoing.via, verdict).await?;
        let (_, header, route) = checked?;

        let origin = outgoing.target.origin.clone();
        let via = outgoing.via;
        let scrubber = vault.scrubber(&evaluator.sealed().secrets(), &origin).await?;
        let accepts_gzip = via == Via::Verb
            || outgoing
                .headers
                .get_all(ACCEPT_ENCODING)
                .iter()
                .any(|value| value.to_str().is_ok_and(|value| value.contains("gzip")));
        let is_bound = vault.has_secret_for(&origin);
        // For a program, decode only if the reply is scrubbed and either the origin has a secret or gzip was requested.
        // Any other compressed body is most likely an archive, which must arrive unchanged.
        let decodes = via != Via::Proxy || (scrubber.is_some() && (is_bound || accepts_gzip));
        let is_scrubbed = scrubber.is_some();
        let sets_encoding = decodes || is_scrubbed;
        let has_body = !outgoing.body.is_end_stream();
        let is_body_expected = [Method::POST, Method::PUT, Method::PATCH].contains(&outgoing.method);
        let mut tracker = RequestTracker::new(Arc::clone(&self.run), request_id, &outgoing, scrubber, permit);
        let sent = Arc::clone(&tracker.sent);
        outgoing.body = outgoing
            .body
            .map_frame(move |frame| {
                sent.fetch_add(frame.data_ref().map_or(0, Bytes::len) as u64, Ordering::Relaxed);
                // A request's trailers are dropped, since they would be headers that no check has seen.
                Frame::data(frame.into_data().unwrap_or_default())
            })
            .boxed();
        let upgrade = outgoing.upgrade.take();
        let is_reused = matches!(route, Route::Reuse(_));
        let answered = async {
            let mut request = outgoing.into_request()?;
            let headers = request.headers_mut();
            if sets_encoding {
                headers
                    .insert(ACCEPT_ENCODING, HeaderValue::from_static(if accepts_gzip { "gzip" } else { "identity" }));
            }
            if is_scrubbed {
                for name in grpc::ACCEPT_COMPRESSION {
                    headers.remove(name);
                }
            }
            // A server that ignores the body would parse it as the next request, which has not been checked.
            if has_body && !is_body_expected {
                headers.insert(CONNECTION, HeaderValue::from_static("close"));
            }
            if is_bound {
                // With range requests, a run could read a secret that the server has stored in pieces too small to be
                // scrubbed.
                for name in [RANGE, IF_RANGE, HeaderName::from_static("request-range")] {
                    headers.remove(name);
                }
            }
            if let Some((name, value)) = header {
                headers.insert(name, value);
            }
            let mut upstream = self.connector.connect(&origin, route, pool).await?;
            tracker.event.address = upstream.address.to_string();
            // The idle timeout does not fire while the upload makes progress.
            let uploaded = || tracker.sent.load(Ordering::Relaxed);
            let answer = async { Ok(upstream.connection.send(&origin, request).await?) };
            let response = unless_idle(self.run.settings()?.idle_seconds, uploaded, answer).await?;
            let is_agreed = upgrade.is_some() && websocket::is_upgrade(response.headers());
            if response.status() == StatusCode::SWITCHING_PROTOCOLS && !is_agreed {
                return Err(Fault::Failed("the server switched to a protocol that was not asked for".into()));
            }
            Ok((response, upstream))
        };
        let (mut response, upstream) = match answered.await {
            Ok(answered) => answered,
            Err(fault) => {
                pool.lost_connection.store(is_reused && matches!(fault, Fault::Failed(_)), Ordering::Relaxed);
                return Err(tracker.fail(fault).await);
            }
        };
        let guard = Arc::clone(&upstream.connection.guard);
        if let Some(client) = upgrade
            && response.status() == StatusCode::SWITCHING_PROTOCOLS
        {
            return tracker.relay_websocket(response, client, guard).await;
        }
        if is_bound {
            response.headers_mut().remove(ACCEPT_RANGES);
        }
        let is_reusable = !has_body || (is_body_expected && response.status().is_success());
        if is_reusable && !upstream.connection.is_http2() {
            pool.keep(upstream);
        }
        tracker.relay(response, decodes, guard).await
    }

    /// Logs the decision on a request, and returns the request's id. For an allowed request, `verdict` has the rule and
    /// whether a secret was added, or `None` if the sandbox allowed it as a plain connection.
    pub(super) async fn log_request(
        &self,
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
            Err(fault) => (event.denial, event.error) = self.run.explain(fault, "request", via),
        }
        self.run.log(Kind::HttpRequest(event)).await?;
        Ok(request_id)
    }

    /// Logs a proxy request that has no valid URL to check, and returns the fault to answer it with.
    pub(super) async fn refuse_malformed(&self, method: &Method, error: String) -> Fault {
        let _permit = match self.run.acquire_permit() {
            Ok(permit) => permit,
            Err(fault) => return fault,
        };
        let event = HttpRequest { error: error.clone(), ..request_event(method, Via::Proxy) };
        match self.run.log(Kind::HttpRequest(event)).await {
            Ok(()) => Fault::Invalid(error),
            Err(log_error) => log_error.into(),
        }
    }
}

fn request_event(method: &Method, via: Via) -> HttpRequest {
    HttpRequest {
        method: parse_method(method.as_str(), false).unwrap_or_else(|_| method.as_str().chars().take(16).collect()),
        via: via.name().into(),
        ..HttpRequest::default()
    }
}
