//! An HTTP request that is about to be sent, and the checks that choose its rule and its secret.

use agsh_api::http::drop_hop_by_hop;
use agsh_api::rules::BUILT_IN;
use agsh_api::secret::Secret;
use agsh_policy::http::{WEBSOCKET, parse_method, placeholder};
use agsh_policy::{Decision, Evaluator, HttpRule, Target};
use hyper::header::{HOST, HeaderMap, HeaderValue, TE};
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request};

use crate::request::{Body, Fault, Via};
use crate::vault::Vault;
use crate::websocket;

/// Headers that can make a server act on a different method, path or host than the one that was checked.
const OVERRIDES: [&str; 7] = [
    "forwarded",
    "x-forwarded-host",
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];

/// Which secret a request is to carry.
#[derive(Clone)]
pub(super) enum SecretChoice {
    /// The secret of the rule that allows the request.
    ByRule,
    /// The secret that the verb's caller named. The rule must name it too.
    Named(String),
    /// No secret, because the request was redirected from another origin.
    None,
    /// The secret of this rule, which belongs to a model or a remote MCP server.
    OfRule(Box<HttpRule>),
}

pub(super) struct Outgoing {
    pub method: Method,
    pub target: Target,
    pub headers: HeaderMap,
    pub body: Body,
    pub secret: SecretChoice,
    pub via: Via,
    /// If the client asks for a WebSocket, its connection once that is agreed. The method is then [`WEBSOCKET`].
    pub upgrade: Option<OnUpgrade>,
}

impl Outgoing {
    pub(crate) fn into_request(mut self) -> Result<Request<Body>, Fault> {
        // gRPC servers refuse a call without this header.
        let accepts_trailers = self.headers.get(TE).is_some_and(|value| value == "trailers");
        drop_hop_by_hop(&mut self.headers);
        if accepts_trailers {
            self.headers.insert(TE, HeaderValue::from_static("trailers"));
        }
        if self.method == WEBSOCKET {
            self.method = Method::GET;
            websocket::set_upgrade_headers(&mut self.headers);
        }
        let request = Request::builder().method(self.method).uri(self.target.path_and_query());
        let mut request = request
            .header(HOST, self.target.origin.authority())
            .body(self.body)
            .map_err(|error| Fault::Invalid(format!("the URL cannot be sent: {error}")))?;
        self.headers.remove(HOST);
        request.headers_mut().extend(self.headers);
        Ok(request)
    }

    pub(crate) fn refuse(&self, rule: String, advice: &str) -> Fault {
        Fault::Denied(Box::new(Decision::deny_request(self.method.as_str(), &self.target, rule, advice)))
    }

    /// Checks the request against the policy. Returns the rule that allows it, and the secret to add, if any.
    pub(crate) fn authorize<'a>(
        &'a self,
        evaluator: &'a Evaluator,
        vault: &'a Vault,
    ) -> Result<(&'a HttpRule, Option<&'a Secret>), Fault> {
        if parse_method(self.method.as_str(), false).map_err(Fault::Invalid)? != self.method.as_str() {
            return Err(Fault::Invalid("a method must be in capitals".into()));
        }
        if self.method == WEBSOCKET && self.upgrade.is_none() {
            return Err(Fault::Invalid(format!("{WEBSOCKET} is no HTTP method; open a WebSocket from a program")));
        }
        let origin = &self.target.origin;
        if let SecretChoice::OfRule(rule) = &self.secret {
            evaluator.check_host(origin).map_err(Fault::Denied)?;
            evaluator.check_layers(rule, self.method.as_str(), &self.target).map_err(Fault::Denied)?;
            return Ok((rule, rule.secret().map(|name| self.secret_of(rule, name, vault)).transpose()?));
        }
        let rules = evaluator
            .decide_http(self.method.as_str(), &self.target, &|secret| vault.origins(secret))
            .map_err(Fault::Denied)?;
        // CGI and its successors treat `_` in a header name as `-`.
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
        let has_placeholder = |secret: &str| {
            self.headers.values().any(|value| value.to_str().is_ok_and(|value| value.ends_with(&placeholder(secret))))
        };
        // On a tie `max_by_key` takes the last rule, so the manifest's own rules win over those of its roles.
        let preference = |rule: &&HttpRule| match (&self.secret, rule.secret()) {
            (SecretChoice::Named(requested), Some(secret)) if requested == secret => 3,
            (SecretChoice::ByRule, Some(secret)) if vault.origins(secret).contains(origin) => {
                2 + u8::from(has_placeholder(secret))
            }
            (_, None) => 1,
            _ => 0,
        };
        let rule = rules.into_iter().max_by_key(preference).ok_or_else(|| Fault::Failed("no rule was found".into()))?;
        let name = match (&self.secret, rule.secret()) {
            (SecretChoice::Named(requested), held) if held != Some(requested) => {
                let advice = format!(
                    "The rule does not name the secret `{requested}`. Leave auth_scope out, or give the one that it names."
                );
                return Err(self.refuse(rule.cite(), &advice));
            }
            (SecretChoice::None, _) | (_, None) => return Ok((rule, None)),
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
