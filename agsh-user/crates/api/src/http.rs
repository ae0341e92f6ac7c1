//! Constants and header handling shared by agsh's servers and its proxy.

use std::time::Duration;

use axum::http::{HeaderMap, header};
use hyper::header::{CONNECTION, HeaderName};

/// How long a server waits after `accept` fails. The usual cause is a lack of fds or memory, so an immediate retry
/// would fail too.
pub const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Returns the token of an `Authorization: Bearer` header.
pub fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
}

/// Headers that apply to a single connection, which the proxy does not forward. Dropping `Upgrade` prevents a switch to
/// a protocol that agsh cannot inspect. Dropping `Alt-Svc` keeps clients from trying another route to the server.
const HOP_BY_HOP: [&str; 11] = [
    "alt-svc",
    "connection",
    "expect",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// Removes the hop-by-hop headers, including any that the `Connection` header names.
pub fn drop_hop_by_hop(headers: &mut HeaderMap) {
    let named = headers.get_all(CONNECTION).iter().flat_map(|value| value.to_str().unwrap_or_default().split(','));
    let named: Vec<_> = named.filter_map(|name| HeaderName::try_from(name.trim()).ok()).collect();
    for name in named.iter().map(HeaderName::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
}
