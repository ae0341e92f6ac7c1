//! HTTP requests for verbs. Each redirect is checked like the first request, and the body is read up to a limit.

use agsh_policy::Target;
use bytes::Bytes;
use http_body_util::{BodyExt as _, Full};
use hyper::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, HeaderValue, LOCATION, USER_AGENT};
use hyper::{Method, StatusCode};

use crate::connection::Pool;
use crate::exchange::HttpClient;
use crate::outgoing::{Outgoing, SecretChoice};
use crate::reply::Scrubbed;
use crate::request::{Fault, Via};
use crate::shared;

const MAX_REDIRECTS: usize = 10;

pub struct Fetch {
    pub method: Method,
    pub target: Target,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// The name of the secret to use, if the caller chose one.
    pub secret: Option<String>,
    pub follow_redirects: bool,
    pub max_body_bytes: usize,
}

pub struct Fetched {
    pub status: StatusCode,
    /// The final URL, after any redirects.
    pub target: Target,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
    pub truncated: bool,
    /// The number of times that a secret was masked, in the headers, the body and the redirects.
    pub scrubbed: u64,
}

pub(crate) async fn fetch(client: &HttpClient, fetch: Fetch) -> Result<Fetched, Fault> {
    let Fetch { mut method, mut target, mut headers, mut body, secret, follow_redirects, max_body_bytes } = fetch;
    let mut secret = secret.map_or(SecretChoice::ByRule, SecretChoice::Named);
    headers.entry(USER_AGENT).or_insert(HeaderValue::from_static(shared::USER_AGENT));
    headers.entry(ACCEPT).or_insert(HeaderValue::from_static("*/*"));
    let mut earlier = 0;
    for _ in 0..=MAX_REDIRECTS {
        headers.remove(CONTENT_LENGTH);
        if !body.is_empty() || [Method::POST, Method::PUT, Method::PATCH].contains(&method) {
            headers.insert(CONTENT_LENGTH, body.len().into());
        }
        let content = Full::new(body.clone()).map_err(Into::into).boxed();
        let outgoing = Outgoing {
            method: method.clone(),
            target: target.clone(),
            headers: headers.clone(),
            body: content,
            secret: secret.clone(),
            via: Via::Verb,
            upgrade: None,
        };
        let (reply, mut content) = client.exchange(outgoing, &Pool::default()).await?.into_parts();
        let scrubbed = reply.extensions.get::<Scrubbed>().cloned().unwrap_or_default();
        let is_redirect = follow_redirects && matches!(reply.status.as_u16(), 301..=303 | 307 | 308);
        let location = if is_redirect { reply.headers.get(LOCATION) } else { None };
        let Some(location) = location else {
            let mut fetched = Fetched {
                status: reply.status,
                target,
                headers: reply.headers,
                body: Vec::new(),
                truncated: false,
                scrubbed: 0,
            };
            while !fetched.truncated
                && let Some(frame) = content.frame().await
            {
                let piece = frame.map_err(|error| Fault::Failed(error.to_string()))?.into_data().unwrap_or_default();
                let room = max_body_bytes - fetched.body.len();
                fetched.truncated = piece.len() > room;
                fetched.body.extend_from_slice(&piece[..piece.len().min(room)]);
            }
            return Ok(Fetched { scrubbed: earlier + scrubbed.count(), ..fetched });
        };
        earlier += scrubbed.count();
        if scrubbed.is_ambiguous() && location.as_bytes().contains(&b'*') {
            return Err(Fault::Failed(format!(
                "cannot follow the redirect from {target}: the text of a short secret was scrubbed from it"
            )));
        }
        let next = target.join(&String::from_utf8_lossy(location.as_bytes()));
        let next =
            next.map_err(|problem| Fault::Failed(format!("cannot follow the redirect from {target}: {problem}")))?;
        if next.origin != target.origin {
            // Any header that the caller set may be a credential, so send only harmless ones to the new origin.
            let kept = [ACCEPT, CONTENT_TYPE, USER_AGENT]
                .into_iter()
                .filter_map(|name| Some((name.clone(), headers.get(name)?.clone())));
            headers = kept.collect();
            secret = SecretChoice::None;
        }
        if (reply.status == StatusCode::SEE_OTHER && method != Method::HEAD)
            || (reply.status.as_u16() < 303 && method == Method::POST)
        {
            method = Method::GET;
            body = Bytes::new();
            headers.remove(CONTENT_TYPE);
        }
        target = next;
    }
    Err(Fault::Failed(format!("gave up after {MAX_REDIRECTS} redirects, at {target}")))
}
