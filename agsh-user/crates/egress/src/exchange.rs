//! Sends an HTTP request from a verb, the proxy or the model gateway. Each is checked, logged, given its secret and
//! then sent.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use agsh_policy::{Evaluator, HttpRule};
use bytes::Bytes;
use http_body_util::BodyExt as _;
use hyper::body::{Body as _, Frame};
use hyper::header::{ACCEPT_ENCODING, ACCEPT_RANGES, CONNECTION, HeaderMap, HeaderName, HeaderValue, IF_RANGE, RANGE};
use hyper::{Method, Response, StatusCode};

use crate::connection::Pool;
use crate::context::RunContext;
use crate::credential::Credential;
use crate::dial::{Connector, Route};
use crate::outgoing::Outgoing;
use crate::recheck::{self, Recheck};
use crate::reply::RequestTracker;
use crate::request::{Body, Fault, Via, unless_idle};
use crate::request_log::log_request;
use crate::vault::Vault;
use crate::{agent_refresh, grpc, renewal, websocket};

/// Sends one run's HTTP requests.
pub(crate) struct HttpClient {
    pub run: Arc<RunContext>,
    pub connector: Connector,
}

/// How one request and its reply are treated.
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
struct Terms {
    is_scrubbed: bool,
    /// Whether any of the user's secrets is bound to the origin.
    is_bound: bool,
    accepts_gzip: bool,
    /// Whether a compressed reply is decompressed.
    decodes: bool,
    has_body: bool,
    is_body_expected: bool,
}

impl Terms {
    fn of(outgoing: &Outgoing, is_scrubbed: bool, is_bound: bool) -> Self {
        let mut encodings = outgoing.headers.get_all(ACCEPT_ENCODING).iter();
        let accepts_gzip = outgoing.via == Via::Verb
            || encodings.any(|value| value.to_str().is_ok_and(|value| value.contains("gzip")));
        Self {
            is_scrubbed,
            is_bound,
            accepts_gzip,
            // For a program, decode only if the reply is scrubbed and either the origin has a secret or gzip was
            // requested. Any other compressed body is most likely an archive, which must arrive unchanged.
            decodes: outgoing.via != Via::Proxy || (is_scrubbed && (is_bound || accepts_gzip)),
            has_body: !outgoing.body.is_end_stream(),
            is_body_expected: [Method::POST, Method::PUT, Method::PATCH].contains(&outgoing.method),
        }
    }

    fn set_headers(&self, headers: &mut HeaderMap) {
        if self.decodes || self.is_scrubbed {
            headers
                .insert(ACCEPT_ENCODING, HeaderValue::from_static(if self.accepts_gzip { "gzip" } else { "identity" }));
        }
        if self.is_scrubbed {
            for name in grpc::ACCEPT_COMPRESSION {
                headers.remove(name);
            }
        }
        // A server that ignores the body would parse it as the next request, which has not been checked.
        if self.has_body && !self.is_body_expected {
            headers.insert(CONNECTION, HeaderValue::from_static("close"));
        }
        // With range requests, a run could read a secret that the server has stored in pieces too small to be scrubbed.
        if self.is_bound {
            for name in [RANGE, IF_RANGE, HeaderName::from_static("request-range")] {
                headers.remove(name);
            }
        }
    }
}

impl HttpClient {
    /// Checks, logs and sends one request, and returns the scrubbed reply. `pool` has the client's connections.
    pub(super) async fn exchange(&self, mut outgoing: Outgoing, pool: &Pool) -> Result<Response<Body>, Fault> {
        let permit = self.run.acquire_permit()?;
        let evaluator = self.run.latest_evaluator().await?;
        let logins = self.run.loans.refreshed_at(&outgoing.target);
        if !logins.is_empty() {
            return agent_refresh::answer(&self.connector, outgoing, logins).await;
        }
        let vault = match self.current_vault(&outgoing, &evaluator).await {
            Ok(vault) => vault,
            Err(fault) => {
                log_request(&self.run, &outgoing.method, &outgoing.target, outgoing.via, Err(&fault)).await?;
                return Err(fault);
            }
        };
        let checked = async {
            let (rule, secret) = outgoing.authorize(&evaluator, &vault)?;
            let mut credential = None;
            if let Some((name, secret)) = rule.secret().zip(secret) {
                credential =
                    Some(Credential { name: name.into(), secret: secret.clone(), token: vault.token(secret)? });
            }
            credential.take_if(|credential| !credential.fits(outgoing.target.path_and_query()));
            let route = self.connector.route(&evaluator, rule, &outgoing.target.origin, pool, outgoing.via).await?;
            Ok((rule, credential, route))
        };
        let checked = checked.await;
        let verdict = checked.as_ref().map(|(rule, credential, _)| Some((*rule, credential.is_some())));
        let request_id = log_request(&self.run, &outgoing.method, &outgoing.target, outgoing.via, verdict).await?;
        let (rule, credential, route) = checked?;
        let recheck = self.apply_switches(&evaluator, rule, &outgoing).await?;

        let origin = outgoing.target.origin.clone();
        let scrubber = vault.scrubber(&evaluator.sealed().secrets(), &origin).await?;
        let terms = Terms::of(&outgoing, scrubber.is_some(), vault.has_secret_for(&origin));
        let mut tracker = RequestTracker::new(Arc::clone(&self.run), request_id, &outgoing, scrubber, permit);
        let sent = Arc::clone(&tracker.sent);
        outgoing.body = recheck::body(recheck.as_ref(), outgoing.body)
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
            terms.set_headers(request.headers_mut());
            if let Some(credential) = &credential {
                credential.add_to(&mut request).await?;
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
        if let Some(credential) = credential
            && response.status() == StatusCode::UNAUTHORIZED
        {
            vault.note_rejection(&credential.name);
        }
        let guard = Arc::clone(&upstream.connection.guard);
        if let Some(client) = upgrade
            && response.status() == StatusCode::SWITCHING_PROTOCOLS
        {
            return tracker.relay_websocket(response, client, guard, recheck).await;
        }
        if terms.is_bound {
            response.headers_mut().remove(ACCEPT_RANGES);
        }
        let is_reusable = !terms.has_body || (terms.is_body_expected && response.status().is_success());
        if is_reusable && !upstream.connection.is_http2() {
            pool.keep(upstream);
        }
        tracker.relay(response, terms.decodes, guard).await
    }

    /// Throws the switches that an allowed request throws. If a program may send more over it, returns the check for
    /// that.
    async fn apply_switches(
        &self,
        evaluator: &Evaluator,
        rule: &HttpRule,
        outgoing: &Outgoing,
    ) -> Result<Option<Arc<Recheck>>, Fault> {
        let Outgoing { method, target, via, .. } = outgoing;
        if rule.is_for_a_model() || evaluator.sealed().switches.is_empty() {
            return Ok(None);
        }
        let thrown = evaluator.sealed().switches_that(|switch| switch.is_thrown_by_request(method.as_str(), target));
        self.run.backend.throw(thrown, "http", format!("{method} {target}")).await?;
        if *via != Via::Proxy {
            return Ok(None);
        }
        let (rule, own_method, own_target) = (rule.clone(), method.clone(), target.clone());
        let check = move |evaluator: &Evaluator| {
            evaluator.check_host(&own_target.origin)?;
            evaluator.check_layers(&rule, own_method.as_str(), &own_target)
        };
        Ok(Recheck::new(&self.run, method, target, thrown, Box::new(check)))
    }

    /// Returns the run's secrets, after renewing the one that `outgoing` is to carry if that is due.
    async fn current_vault(&self, outgoing: &Outgoing, evaluator: &Evaluator) -> Result<Arc<Vault>, Fault> {
        let vault = self.run.vault()?;
        if let Ok((rule, Some(secret))) = outgoing.authorize(evaluator, &vault)
            && let Some(name) = rule.secret()
            && let Some(cause) = vault.cause_to_renew(name, secret)
        {
            renewal::renew(&self.connector, name, secret.clone(), cause).await?;
            return Ok(self.run.vault()?);
        }
        Ok(vault)
    }
}
