//! The one path of an HTTP request, from a verb or from the proxy: check, log, add the secret, send.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use agsh_api::http::drop_hop_by_hop;
use agsh_api::proto::event::Kind;
use agsh_api::proto::{HttpRequest, PLAIN_CONNECTION};
use agsh_api::secret::Secret;
use agsh_base::error::{Context as _, Error};
use agsh_policy::http::{parse_method, placeholder};
use agsh_policy::{Decision, Evaluator, HttpRule, Target};
use bytes::Bytes;
use http_body_util::BodyExt as _;
use http_body_util::combinators::BoxBody;
use hyper::body::{Body as _, Incoming};
use hyper::header::{
    ACCEPT_ENCODING, ACCEPT_RANGES, CONNECTION, HOST, HeaderMap, HeaderName, HeaderValue, IF_RANGE, RANGE,
};
use hyper::{Method, Request, Response};

use crate::dial::{Route, Upstream};
use crate::reply::Tally;
use crate::run_egress::{Fault, RunEgress, Via};
use crate::secrets::Vault;

pub(crate) type Body = BoxBody<Bytes, Box<dyn std::error::Error + Send + Sync>>;

/// With one of these a server would act on another method, path or host than the one that was checked.
const OVERRIDES: [&str; 7] = [
    "forwarded",
    "x-forwarded-host",
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];
pub(super) const BUILT_IN: &str = "built into agsh";

/// Which secret a request is to carry.
#[derive(Clone)]
pub(super) enum Choice {
    /// That of the rule which allows it.
    ByRule,
    Named(String),
    /// It was redirected from another origin.
    None,
    /// That of a model's server, whose rule this is.
    OfModel(Box<HttpRule>),
}

pub(super) struct Outgoing {
    pub method: Method,
    pub target: Target,
    pub headers: HeaderMap,
    pub body: Body,
    pub secret: Choice,
    pub via: Via,
}

impl Outgoing {
    pub(crate) fn into_request(mut self) -> Result<Request<Body>, Fault> {
        drop_hop_by_hop(&mut self.headers);
        let request = Request::builder().method(self.method).uri(self.target.path_and_query());
        let mut request = request
            .header(HOST, self.target.origin.authority())
            .body(self.body)
            .map_err(|error| Fault::Invalid(format!("the URL cannot be sent: {error}")))?;
        self.headers.remove(HOST);
        request.headers_mut().extend(self.headers);
        Ok(request)
    }

    fn refuse(&self, rule: String, advice: &str) -> Fault {
        Fault::Denied(Box::new(Decision::of_request(self.method.as_str(), &self.target, rule, advice)))
    }

    /// The rule that the request goes under, and the secret that it gets.
    fn authorize<'a>(
        &'a self,
        evaluator: &'a Evaluator,
        vault: &'a Vault,
    ) -> Result<(&'a HttpRule, Option<&'a Secret>), Fault> {
        if parse_method(self.method.as_str(), false).map_err(Fault::Invalid)? != self.method.as_str() {
            return Err(Fault::Invalid("a method must be in capitals".into()));
        }
        let origin = &self.target.origin;
        if let Choice::OfModel(rule) = &self.secret {
            evaluator.check_host(origin).map_err(Fault::Denied)?;
            return Ok((rule, rule.secret().map(|name| self.secret_of(rule, name, vault)).transpose()?));
        }
        let rules = evaluator
            .decide_http(self.method.as_str(), &self.target, &|secret| vault.origins(secret))
            .map_err(Fault::Denied)?;
        // CGI and its heirs take `_` for `-`.
        if let Some(name) =
            self.headers.keys().find(|name| OVERRIDES.contains(&name.as_str().replace('_', "-").as_str()))
        {
            return Err(self.refuse(
                BUILT_IN.into(),
                &format!("The header {name} could turn it into another request. Leave it out."),
            ));
        }
        if self.target.has_parameter("_method") {
            return Err(
                self.refuse(BUILT_IN.into(), "The parameter _method could turn it into another request. Leave it out.")
            );
        }
        let is_shown = |secret: &str| {
            self.headers.values().any(|value| value.to_str().is_ok_and(|value| value.ends_with(&placeholder(secret))))
        };
        // Of equals this takes the last, and the manifest's own rules come after its roles'.
        let fitness = |rule: &&HttpRule| match (&self.secret, rule.secret()) {
            (Choice::Named(wanted), Some(secret)) if wanted == secret => 3,
            (Choice::ByRule, Some(secret)) if vault.origins(secret).contains(origin) => 2 + u8::from(is_shown(secret)),
            (_, None) => 1,
            _ => 0,
        };
        let rule = rules.into_iter().max_by_key(fitness).ok_or_else(|| Fault::Failed("no rule was found".into()))?;
        let name = match (&self.secret, rule.secret()) {
            (Choice::Named(wanted), held) if held != Some(wanted) => {
                let advice = format!(
                    "The rule does not name the secret `{wanted}`. Leave auth_scope out, or give the one that it names."
                );
                return Err(self.refuse(rule.cite(), &advice));
            }
            (Choice::None, _) | (_, None) => return Ok((rule, None)),
            (_, Some(name)) => name,
        };
        Ok((rule, Some(self.secret_of(rule, name, vault)?)))
    }

    fn secret_of<'a>(&self, rule: &HttpRule, name: &str, vault: &'a Vault) -> Result<&'a Secret, Fault> {
        let origin = &self.target.origin;
        let problem = match vault.get(name) {
            Some(secret) if secret.origins.contains(origin) => return Ok(secret),
            Some(_) => format!("Its secret `{name}` is not bound to {origin}."),
            None => format!("The run's user has no secret `{name}`."),
        };
        Err(self.refuse(
            rule.cite(),
            &format!("{problem} Outside the run, they can set it with `agsh secret set {name} --origin {origin}`."),
        ))
    }
}

impl RunEgress {
    /// `kept` is the client's last connection to a server, which is used again if it fits.
    pub(super) async fn exchange(
        self: &Arc<Self>,
        mut outgoing: Outgoing,
        kept: &mut Option<Upstream>,
    ) -> Result<Response<Body>, Fault> {
        let permit = self.begin()?;
        let (evaluator, vault) = (self.evaluator()?, self.vault()?);
        let checked = async {
            let (rule, secret) = outgoing.authorize(&evaluator, &vault)?;
            let header = secret.map(|secret| vault.header(secret)).transpose()?;
            Ok((
                rule,
                header,
                self.route(&evaluator, rule, &outgoing.target.origin, kept.as_ref(), outgoing.via).await?,
            ))
        };
        let checked = checked.await;
        let verdict = checked.as_ref().map(|(rule, header, _)| Some((*rule, header.is_some())));
        let request_id = self.log_request(&outgoing.method, &outgoing.target, outgoing.via, verdict).await?;
        let (_, header, route) = checked?;

        let (origin, via) = (outgoing.target.origin.clone(), outgoing.via);
        let scrubber = vault.scrubber(&evaluator.sealed().secrets(), &origin).await?;
        let takes_gzip = via == Via::Verb
            || outgoing
                .headers
                .get_all(ACCEPT_ENCODING)
                .iter()
                .any(|value| value.to_str().is_ok_and(|value| value.contains("gzip")));
        let is_bound = vault.has_one_for(&origin);
        // Elsewhere, a body that is compressed unasked is most likely an archive, which must arrive as it is.
        let decodes = via != Via::Proxy || (scrubber.is_some() && (is_bound || takes_gzip));
        let (asks_plainly, has_body) = (decodes || scrubber.is_some(), !outgoing.body.is_end_stream());
        let is_body_expected = [Method::POST, Method::PUT, Method::PATCH].contains(&outgoing.method);
        let mut tally = Tally::new(Arc::clone(self), request_id, &outgoing, scrubber, permit);
        let sent = Arc::clone(&tally.sent);
        outgoing.body = (outgoing.body)
            .map_frame(move |frame| {
                sent.fetch_add(frame.data_ref().map_or(0, Bytes::len) as u64, Ordering::Relaxed);
                frame
            })
            .boxed();
        let answered = async {
            let mut request = outgoing.into_request()?;
            let headers = request.headers_mut();
            if asks_plainly {
                headers.insert(ACCEPT_ENCODING, HeaderValue::from_static(if takes_gzip { "gzip" } else { "identity" }));
            }
            // A server that does not read a body takes it for the next request, which nobody has checked.
            if has_body && !is_body_expected {
                headers.insert(CONNECTION, HeaderValue::from_static("close"));
            }
            if is_bound {
                // A secret that the server has stored could otherwise be read a few bytes at a time.
                for name in [RANGE, IF_RANGE, HeaderName::from_static("request-range")] {
                    headers.remove(name);
                }
            }
            if let Some((name, value)) = header {
                headers.insert(name, value);
            }
            let mut upstream = match (route, kept.take()) {
                (Route::Kept, Some(upstream)) => upstream,
                (route, _) => self.dial(&origin, route).await?,
            };
            tally.event.address = upstream.address.to_string();
            let response = send(&mut upstream, request, &tally.sent, self.settings()?.idle_seconds).await?;
            Ok((response, upstream))
        };
        match answered.await {
            Ok((mut response, upstream)) => {
                if is_bound {
                    response.headers_mut().remove(ACCEPT_RANGES);
                }
                let hold = upstream.hold();
                *kept = (!has_body || (is_body_expected && response.status().is_success())).then_some(upstream);
                tally.relay(response, decodes, hold).await
            }
            Err(fault) => Err(tally.fail(fault).await),
        }
    }

    /// `verdict` has the rule and whether a secret was added, or `None` for a connection that the cage allowed.
    pub(super) async fn log_request(
        self: &Arc<Self>,
        method: &Method,
        target: &Target,
        via: Via,
        verdict: Result<Option<(&HttpRule, bool)>, &Fault>,
    ) -> Result<String, Error> {
        let request_id = format!("{:016x}", getrandom::u64().context("cannot name the request")?);
        let mut event = HttpRequest { request_id: request_id.clone(), url: target.to_string(), ..asked(method, via) };
        match verdict {
            Ok(Some((rule, with_secret))) => {
                event.rule = rule.cite();
                event.secret = rule.secret().filter(|_| with_secret).unwrap_or_default().into();
            }
            Ok(None) => event.rule = PLAIN_CONNECTION.into(),
            Err(fault) => (event.denial, event.error) = self.explain(fault, "request", via),
        }
        self.log(Kind::HttpRequest(event)).await.map(|()| request_id)
    }

    /// Logs a request to the proxy that has no URL to check.
    pub(super) async fn refuse_malformed(self: &Arc<Self>, method: &Method, error: String) -> Fault {
        let logged = async {
            let _permit = self.begin()?;
            Ok(self.log(Kind::HttpRequest(HttpRequest { error: error.clone(), ..asked(method, Via::Proxy) })).await?)
        };
        logged.await.err().unwrap_or(Fault::Invalid(error))
    }
}

fn asked(method: &Method, via: Via) -> HttpRequest {
    HttpRequest {
        method: parse_method(method.as_str(), false).unwrap_or_else(|_| method.as_str().chars().take(16).collect()),
        via: via.name().into(),
        ..HttpRequest::default()
    }
}

/// An upload that goes on is no silence.
async fn send(
    upstream: &mut Upstream,
    request: Request<Body>,
    sent: &AtomicU64,
    idle_seconds: u64,
) -> Result<Response<Incoming>, Fault> {
    let sender = &mut upstream.connection.sender;
    let mut answer = std::pin::pin!(async {
        sender.ready().await?;
        sender.send_request(request).await
    });
    loop {
        let before = sent.load(Ordering::Relaxed);
        match tokio::time::timeout(Duration::from_secs(idle_seconds), &mut answer).await {
            Ok(response) => return Ok(response.context("cannot hear from the server")?),
            Err(_) if sent.load(Ordering::Relaxed) > before => {}
            Err(_) => return Err(Fault::TimedOut(format!("the server said nothing for {idle_seconds} s"))),
        }
    }
}
