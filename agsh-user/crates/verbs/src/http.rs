//! Verbs that make HTTP requests. The broker sends them, subject to the manifest's `[[net.http]]` rules.

use std::collections::BTreeMap;
use std::time::Duration;

use agsh_base::text;
use agsh_egress::{Fault, Fetch, Fetched};
use agsh_jobs::binary::{self, Binary};
use agsh_policy::http::{parse_method, placeholder};
use agsh_policy::{HttpRule, NO_RULE, Target};
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::context::{Call, Context, Entry};
use crate::failure::Failure;
use crate::json::is_default;
use crate::refusal::Refusal;
use crate::verb::{Effect, Verb, entry};
use crate::wait::{MAX_WAIT_SECONDS, check_timeout};

/// The limit on a request body, and on the part of a response body that is kept. A program in the run can transfer more
/// through the proxy.
const MAX_BODY_BYTES: usize = 8 << 20;
const MAX_HEADER_BYTES: usize = 32 << 10;
const MAX_HEADERS: usize = 100;
/// The default timeout for a whole request, including redirects.
const DEFAULT_TIMEOUT_SECONDS: u32 = 60;

pub(crate) fn entries() -> Vec<Entry> {
    vec![entry::<HttpGet>(), entry::<HttpPost>(), entry::<HttpRequest>(), entry::<GetSecret>()]
}

/// Converts an egress error. If it is a denial, `action` names the operation that was denied.
pub(crate) fn failure(action: &str, fault: Fault) -> Failure {
    match fault {
        Fault::Denied(decision) => Refusal::by_rule(action, *decision).into(),
        other => Failure::Error(other.message().into()),
    }
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Reply {
    status: u16,
    /// The final URL. Set only if a redirect was followed.
    #[serde(skip_serializing_if = "is_default")]
    url: String,
    headers: BTreeMap<String, String>,
    /// The body as text, or empty if it is binary.
    body: String,
    size: usize,
    #[serde(skip_serializing_if = "is_default")]
    truncated: bool,
    /// The number of times that a secret was replaced with `*`.
    #[serde(skip_serializing_if = "is_default")]
    scrubbed: u64,
    #[serde(flatten)]
    binary: Option<Binary>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct HttpRequest {
    method: String,
    url: String,
    headers: Option<BTreeMap<String, String>>,
    body: Option<Value>,
    auth_scope: Option<String>,
    follow_redirects: Option<bool>,
    timeout_seconds: Option<u32>,
}

/// Returns the URL without its query values, which may be sensitive.
fn for_log(url: &str) -> String {
    Target::parse(url).map(|target| target.to_string()).unwrap_or_default()
}

fn timeout(seconds: Option<u32>) -> Duration {
    Duration::from_secs(seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).clamp(1, MAX_WAIT_SECONDS).into())
}

impl HttpRequest {
    /// Validates the arguments. Errors are logged, so they never quote a header value or the URL.
    fn check(self) -> Result<Fetch, String> {
        check_timeout(self.timeout_seconds)?;
        let given = self.headers.unwrap_or_default();
        let header_bytes: usize = given.iter().map(|(name, value)| name.len() + value.len()).sum();
        if given.len() > MAX_HEADERS || header_bytes > MAX_HEADER_BYTES {
            return Err(format!("a request may have {MAX_HEADERS} headers, of {MAX_HEADER_BYTES} bytes together"));
        }
        let mut headers = HeaderMap::new();
        for (name, value) in given {
            let name = HeaderName::try_from(name).map_err(|_| "a header's name must be one word, such as Accept")?;
            let value = HeaderValue::try_from(value)
                .map_err(|_| format!("the header {name} holds a line break or a control character"))?;
            headers.append(name, value);
        }
        let (body, is_json) = match self.body {
            None => (String::new(), false),
            Some(Value::String(text)) => {
                let is_json = text.trim_start().starts_with(['{', '['])
                    && serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok();
                (text, is_json)
            }
            Some(json) => (json.to_string(), true),
        };
        if body.len() > MAX_BODY_BYTES {
            return Err(format!(
                "the body is over the limit of {MAX_BODY_BYTES} bytes; send it with a program such as curl"
            ));
        }
        if !body.is_empty() {
            let content_type = if is_json { "application/json" } else { "text/plain; charset=utf-8" };
            headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static(content_type));
        }
        Ok(Fetch {
            method: parse_method(&self.method, false)?.parse().map_err(|_| "this is not an HTTP method")?,
            target: Target::parse(&self.url)?,
            headers,
            body: body.into(),
            secret: self.auth_scope.filter(|name| !name.is_empty()),
            follow_redirects: self.follow_redirects.unwrap_or(true),
            max_body_bytes: MAX_BODY_BYTES,
        })
    }
}

impl Verb for HttpRequest {
    const NAME: &str = "http_request";
    const DESCRIPTION: &str = "Like http_post, with any method.";
    const EFFECT: Effect = Effect::Anything;
    const LOGGED: &[&str] = &["method", "auth_scope", "type"];
    type Output = Reply;

    fn target(&self, _: &Context) -> String {
        for_log(&self.url)
    }

    fn timeout(&self) -> Option<Duration> {
        Some(timeout(self.timeout_seconds))
    }

    async fn call(self, call: &Call) -> Result<Reply, Failure> {
        let fetch = self.check().map_err(Failure::Error)?;
        let requested_url = fetch.target.with_query();
        let Fetched { status, target, headers: given, body, truncated, scrubbed } =
            call.services.run_egress.fetch(fetch).await.map_err(|fault| failure("request", fault))?;
        // A later step could use the altered body and drop the `scrubbed` count, which would hide the change.
        if scrubbed > 0 && call.is_step {
            return Err(Failure::Error(format!(
                "the request was made (status {}), but a secret was scrubbed from its reply, so no other step gets \
                 that. Called by itself, the verb gives the reply with `scrubbed` set",
                status.as_u16()
            )));
        }
        let mut headers: BTreeMap<String, String> = BTreeMap::new();
        for (name, value) in &given {
            let value = text::from_bytes(value.as_bytes());
            headers.entry(name.to_string()).and_modify(|all| *all = format!("{all}, {value}")).or_insert(value);
        }
        let content_type = headers.get("content-type").map(|value| value.to_ascii_lowercase()).unwrap_or_default();
        let is_latin1 = ["iso-8859-1", "latin1", "windows-1252"].iter().any(|charset| content_type.contains(charset));
        let text = match binary::as_text(&body, truncated) {
            Some(text) => Some(String::from(text)),
            None if is_latin1 => Some(body.iter().copied().map(char::from).collect()),
            None => None,
        };
        let final_url = target.with_query();
        Ok(Reply {
            status: status.as_u16(),
            url: if final_url == requested_url { String::new() } else { final_url },
            headers,
            size: body.len(),
            truncated,
            scrubbed,
            binary: if text.is_none() { Some(Binary::of(&body)) } else { None },
            body: text.unwrap_or_default(),
        })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct HttpGet {
    url: String,
    auth_scope: Option<String>,
    headers: Option<BTreeMap<String, String>>,
    timeout_seconds: Option<u32>,
}

impl Verb for HttpGet {
    const NAME: &str = "http_get";
    const DESCRIPTION: &str = "GET a URL. agsh adds the secret of the rule that allows it; auth_scope names which.";
    const EFFECT: Effect = Effect::Fetches;
    const LOGGED: &[&str] = HttpRequest::LOGGED;
    const ITEM: &str = "url";
    type Output = Reply;

    fn target(&self, _: &Context) -> String {
        for_log(&self.url)
    }

    fn timeout(&self) -> Option<Duration> {
        Some(timeout(self.timeout_seconds))
    }

    async fn call(self, call: &Call) -> Result<Reply, Failure> {
        let Self { url, auth_scope, headers, timeout_seconds } = self;
        HttpRequest {
            method: "GET".into(),
            url,
            headers,
            body: None,
            auth_scope,
            follow_redirects: None,
            timeout_seconds,
        }
        .call(call)
        .await
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct HttpPost {
    url: String,
    body: Option<Value>,
    auth_scope: Option<String>,
    headers: Option<BTreeMap<String, String>>,
    timeout_seconds: Option<u32>,
}

impl Verb for HttpPost {
    const NAME: &str = "http_post";
    const DESCRIPTION: &str = "Like http_get, but POST a body: a string as it is, anything else as JSON.";
    const EFFECT: Effect = Effect::Anything;
    const LOGGED: &[&str] = HttpRequest::LOGGED;
    type Output = Reply;

    fn target(&self, _: &Context) -> String {
        for_log(&self.url)
    }

    fn timeout(&self) -> Option<Duration> {
        Some(timeout(self.timeout_seconds))
    }

    async fn call(self, call: &Call) -> Result<Reply, Failure> {
        let Self { url, body, auth_scope, headers, timeout_seconds } = self;
        HttpRequest { method: "POST".into(), url, headers, body, auth_scope, follow_redirects: None, timeout_seconds }
            .call(call)
            .await
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct GetSecret {
    name: String,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Binding {
    placeholder: String,
    origins: Vec<String>,
    header: String,
    /// The run's rules that use the secret.
    rules: Vec<String>,
}

impl Verb for GetSecret {
    const NAME: &str = "get_secret";
    const DESCRIPTION: &str = "Where a secret is used, and a placeholder for tools that want a token. Never its value.";
    const EFFECT: Effect = Effect::Reads;
    const LOGGED: &[&str] = &["name", "origins", "header"];
    type Output = Binding;

    fn target(&self, _: &Context) -> String {
        self.name.clone()
    }

    async fn call(self, call: &Call) -> Result<Binding, Failure> {
        let name = text::clip(&self.name);
        let evaluator = call.evaluator();
        let held = evaluator.sealed().secrets();
        // Check the rules before the vault, so that the refusal does not reveal whether the user has such a secret.
        if !held.contains(name.as_str()) {
            let why = format!(
                "no rule of [[net.http]] names it. This run's secrets are: {}.",
                Vec::from_iter(held).join(", ")
            );
            return Err(Refusal::ungrantable("http", "get_secret", name, NO_RULE, &why).into());
        }
        let vault = call.services.run_egress.vault().map_err(|error| Failure::Error(error.to_string()))?;
        let unset = || {
            Failure::Error(format!(
                "the run's user has no secret `{name}`; outside the run, they can set it with `agsh secret set`"
            ))
        };
        let secret = vault.get(&name).ok_or_else(unset)?.describe(&name);
        let rules = evaluator.sealed().http.iter().filter(|rule| rule.secret() == Some(&name)).map(HttpRule::describe);
        Ok(Binding {
            placeholder: placeholder(&name),
            origins: secret.origins,
            header: secret.header,
            rules: rules.collect(),
        })
    }
}
