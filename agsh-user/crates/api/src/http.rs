//! What agsh's HTTP servers and its proxy share.

use std::time::Duration;

use axum::http::{HeaderMap, header};
use hyper::header::{CONNECTION, HeaderName};

/// `accept` fails for want of descriptors or memory, and would fail again at once.
pub const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
}

/// These are about one connection. Without `Upgrade` no stream of frames can follow that agsh cannot read, and
/// without `Alt-Svc` no client goes looking for another way to the server.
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

pub fn drop_hop_by_hop(headers: &mut HeaderMap) {
    let named = headers.get_all(CONNECTION).iter().flat_map(|value| value.to_str().unwrap_or_default().split(','));
    let named: Vec<_> = named.filter_map(|name| HeaderName::try_from(name.trim()).ok()).collect();
    named.iter().map(HeaderName::as_str).chain(HOP_BY_HOP).for_each(|name| drop(headers.remove(name)));
}
