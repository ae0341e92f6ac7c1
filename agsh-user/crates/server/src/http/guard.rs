//! The board's security middleware: authentication, login sessions, and defences against cross-site requests.

use std::net::IpAddr;
use std::sync::Arc;

use agsh_broker::{ControlError, Principal, Session, control};
use axum::extract::rejection::JsonRejection;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse as _, Response};
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::json;

use crate::connection::Remote;
use crate::http::reply::{self, HttpError, Reply};
use crate::http::state::ListenerState;

const CSRF_HEADER: &str = "x-csrf-token";
/// The limit on session cookies tried for one request. It exceeds the number of paths and domains for which a browser
/// could send a cookie of the same name.
const MAX_COOKIES: usize = 32;
const HEADERS: [(&str, &str); 7] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; \
         trusted-types 'none'",
    ),
    ("cache-control", "no-store"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    // Not `no-referrer`, with which a browser may send `Origin: null` even to the page's own server.
    ("referrer-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
];

pub(crate) async fn add_headers(request: Request, next: Next) -> Response {
    let mut response = next.run(request).await;
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

fn header_text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

fn is_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let address = authority.host().trim_matches(['[', ']']).parse::<IpAddr>();
        authority.host().eq_ignore_ascii_case("localhost") || address.is_ok_and(|address| address.is_loopback())
    })
}

/// Rejects cross-site requests. Browsers send `Origin` with every cross-site request that could change state. A client
/// with a bearer token may omit it, because a page cannot make a browser add that token.
pub(crate) async fn check_origin(State(state): State<ListenerState>, request: Request, next: Next) -> Reply {
    let refuse = |why: &str| Err(HttpError(StatusCode::FORBIDDEN, why.into()));
    let headers = request.headers();
    let host = header_text(headers, "host").unwrap_or_default();
    // Prevent DNS rebinding: any site can point its name at this address. With TLS, the certificate proves that the
    // name belongs to this server.
    if !state.has_tls && !is_loopback(host) {
        return refuse("without TLS, the board answers only to localhost and loopback addresses");
    }
    let own = format!("{}://{host}", if state.has_tls { "https" } else { "http" });
    match header_text(headers, "origin") {
        Some(origin) if !origin.eq_ignore_ascii_case(&own) => refuse("this request comes from another origin"),
        None if !request.method().is_safe() && !headers.contains_key(header::AUTHORIZATION) => {
            refuse("this request has neither an Origin nor a bearer token")
        }
        _ => Ok(next.run(request).await),
    }
}

impl ListenerState {
    /// Returns the name of the session cookie. It includes the port, because cookies are shared between all ports of a
    /// host.
    fn cookie_name(&self) -> String {
        format!("{}agsh-{}", if self.has_tls { "__Host-" } else { "" }, self.port)
    }

    fn set_cookie(&self, value: &str) -> [(header::HeaderName, String); 1] {
        let secure = if self.has_tls { "; Secure" } else { "" };
        let expiry = if value.is_empty() { "; Max-Age=0" } else { "" };
        let cookie = format!("{}={value}; Path=/; HttpOnly; SameSite=Strict{secure}{expiry}", self.cookie_name());
        [(header::SET_COOKIE, cookie)]
    }

    /// Returns a candidate session for each cookie with this listener's name. There can be several, because a server on
    /// another port can set cookies of the same name, which may come first.
    fn sessions(&self, headers: &HeaderMap) -> Vec<Session> {
        let lines = headers.get_all(header::COOKIE).iter().map(|line| String::from_utf8_lossy(line.as_bytes()));
        let line = lines.collect::<Vec<_>>().join(";");
        let start = self.cookie_name() + "=";
        let cookies = line.split(';').filter_map(|pair| pair.trim().strip_prefix(&start)).take(MAX_COOKIES);
        let csrf = header_text(headers, CSRF_HEADER).unwrap_or_default();
        cookies.map(|cookie| Session { cookie: cookie.into(), csrf: csrf.into() }).collect()
    }

    async fn principal(&self, remote: &Remote, headers: &HeaderMap) -> Result<Principal, ControlError> {
        let sessions = if headers.contains_key(header::AUTHORIZATION) { Vec::new() } else { self.sessions(headers) };
        let Some((last, others)) = sessions.split_last() else { return remote.bearer(&self.control, headers).await };
        for session in others {
            if let Ok(principal) = remote.record_auth(self.control.authenticate_login(&remote.peer, session).await) {
                return Ok(principal);
            }
        }
        remote.record_auth(self.control.authenticate_login(&remote.peer, last).await)
    }
}

/// Middleware that requires a principal, authenticated by a bearer token, a login session or a client certificate.
pub(crate) async fn identify(
    State(state): State<ListenerState>,
    Extension(remote): Extension<Arc<Remote>>,
    mut request: Request,
    next: Next,
) -> Reply {
    let principal = state.principal(&remote, request.headers()).await?;
    request.extensions_mut().insert(principal);
    // Only `/api/` has a timeout. A chat response takes as long as its run does.
    if request.uri().path().starts_with("/api/") {
        return Ok(control::with_request_timeout(next.run(request)).await?);
    }
    Ok(next.run(request).await)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Credentials {
    token: String,
}

pub(crate) async fn log_in(
    State(state): State<ListenerState>,
    Extension(remote): Extension<Arc<Remote>>,
    body: Result<Json<Credentials>, JsonRejection>,
) -> Reply {
    let Session { cookie, csrf } = remote.record_auth(state.control.log_in(&remote.peer, body?.token.trim()).await)?;
    Ok((state.set_cookie(&cookie), reply::json(&json!({ "csrf": csrf }))).into_response())
}

pub(crate) async fn log_out(
    State(state): State<ListenerState>,
    Extension(remote): Extension<Arc<Remote>>,
    Extension(principal): Extension<Principal>,
) -> Reply {
    state.control.log_out(&remote.peer, &principal).await?;
    Ok((state.set_cookie(""), reply::json(&json!({}))).into_response())
}
