//! Connects to a server, either directly at an address that the policy has checked, or through the site's proxy.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use agsh_base::error::{Context as _, Error};
use agsh_policy::{EgressSettings, Endpoint, Evaluator, HttpRule, Origin};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use futures_util::FutureExt as _;
use futures_util::future::BoxFuture;
use hyper::header::HeaderValue;
use hyper::{StatusCode, Uri};
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_util::io::InspectReader;
use tower::ServiceExt as _;
use url::Url;

use crate::connection::{ALPN_HTTP1, ALPN_HTTP2, BUFFER_BYTES, Connection, Pool, Upstream};
use crate::context::{RunContext, RunExecutor};
use crate::eager::EagerReader;
use crate::request::{Fault, Via};
use crate::resolver::{LOCALHOST, LookupEvent, Resolver};

/// The time allowed for connecting, including the TLS handshake.
const DIAL_TIMEOUT: Duration = Duration::from_secs(30);
/// The delay before the next address is tried in parallel, as RFC 8305 (Happy Eyeballs) recommends.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

trait Io: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Io for T {}

/// How a request reaches its server.
pub(super) enum Route {
    /// Over a connection that was kept from an earlier request of the client's.
    Reuse(Upstream),
    Direct(Vec<SocketAddr>),
    SiteProxy(Url),
}

/// Opens connections to servers for one run.
#[derive(Clone)]
pub(crate) struct Connector {
    pub run: Arc<RunContext>,
    pub resolver: Arc<Resolver>,
}

impl Connector {
    /// Chooses how to reach `origin`. The host is resolved only here, so the addresses that are checked are the ones
    /// that are dialled, and DNS rebinding cannot change them.
    pub(super) async fn route(
        &self,
        evaluator: &Evaluator,
        rule: &HttpRule,
        origin: &Origin,
        pool: &Pool,
        via: Via,
    ) -> Result<Route, Fault> {
        let refusal = |address| evaluator.decide_dial(rule, &origin.host, address);
        let is_usable =
            |kept: &Upstream| kept.origin == *origin && (!kept.is_direct || refusal(kept.address).is_none());
        if let Some(upstream) = pool.take(is_usable) {
            return Ok(Route::Reuse(upstream));
        }
        let proxy = site_proxy(self.run.settings()?, &origin.host)?;
        let found = match (&origin.host, &proxy) {
            (Endpoint::Address(address), _) => vec![*address],
            (Endpoint::Name(name), _) if name.is_localhost() => LOCALHOST.into(),
            (Endpoint::Name(_), Some(proxy)) if !self.run.settings()?.check_proxied_names => {
                return Ok(Route::SiteProxy(proxy.clone()));
            }
            (Endpoint::Name(name), _) => {
                let mut lookup = LookupEvent::new(&self.run, name.to_string(), "", via);
                lookup.event.rule = rule.cite();
                match lookup.finish(self.resolver.query_host_resolver(name).await).await {
                    // A machine behind a proxy often cannot resolve outside names, so leave that to the proxy.
                    Err(_) if proxy.is_some() => Vec::new(),
                    found => found?,
                }
            }
        };
        let mut addresses: Vec<_> = found.into_iter().map(|address| SocketAddr::new(address, origin.port)).collect();
        let mut first_refusal = None;
        addresses.retain(|&address| match refusal(address) {
            Some(decision) => {
                first_refusal.get_or_insert(decision);
                false
            }
            None => true,
        });
        if addresses.is_empty()
            && let Some(decision) = first_refusal
        {
            return Err(Fault::Denied(Box::new(decision)));
        }
        Ok(proxy.map_or(Route::Direct(addresses), Route::SiteProxy))
    }

    /// Returns a connection along `route`. A new HTTP/2 connection goes into the pool at once.
    pub(super) async fn connect(&self, origin: &Origin, route: Route, pool: &Pool) -> Result<Upstream, Fault> {
        if matches!(route, Route::Reuse(_)) || !pool.is_http2 {
            return self.dial(origin, route, false).await;
        }
        let mut is_declined = pool.dialing.lock().await;
        if *is_declined {
            drop(is_declined);
            return self.dial(origin, route, false).await;
        }
        let is_on_route = |kept: &Upstream| match &route {
            Route::Direct(addresses) => kept.is_direct && addresses.contains(&kept.address),
            _ => !kept.is_direct,
        };
        if let Some(upstream) = pool.take(|kept| kept.origin == *origin && is_on_route(kept)) {
            return Ok(upstream);
        }
        let upstream = self.dial(origin, route, true).await?;
        match upstream.share() {
            Some(shared) => pool.keep(shared),
            None => *is_declined = true,
        }
        Ok(upstream)
    }

    /// Connects. With `wants_http2`, it offers HTTP/2 in the TLS handshake, and assumes it if there is no TLS.
    async fn dial(&self, origin: &Origin, route: Route, wants_http2: bool) -> Result<Upstream, Fault> {
        let dial = async {
            let is_direct = matches!(route, Route::Direct(_));
            let (address, stream) = match route {
                Route::Direct(addresses) => {
                    connect(&addresses).await.context(format_args!("cannot connect to {origin}"))?
                }
                Route::SiteProxy(proxy) => self.tunnel(&proxy, origin).await?,
                Route::Reuse(upstream) => return Ok::<_, Error>(upstream),
            };
            let (stream, is_http2) = if origin.secure {
                self.secure(&origin.host, stream, wants_http2).await?
            } else {
                (stream, wants_http2)
            };
            let connection = if is_http2 {
                Connection::http2(stream, RunExecutor(Arc::clone(&self.run))).await?
            } else {
                Connection::http1(stream).await?
            };
            Ok(Upstream { connection, address, origin: origin.clone(), is_direct })
        };
        let timed_out = |_| Fault::TimedOut(format!("cannot connect to {origin} within {} s", DIAL_TIMEOUT.as_secs()));
        Ok(tokio::time::timeout(DIAL_TIMEOUT, dial).await.map_err(timed_out)??)
    }

    /// Starts TLS. Also returns whether the server chose HTTP/2.
    async fn secure(
        &self,
        host: &Endpoint,
        stream: Box<dyn Io>,
        offers_http2: bool,
    ) -> Result<(Box<dyn Io>, bool), Error> {
        let name = match host {
            Endpoint::Name(name) => ServerName::try_from(name.to_string()).context("cannot name the server")?,
            Endpoint::Address(address) => ServerName::from(*address),
        };
        let client = Arc::clone(&self.run.egress.trust.get(self.run.settings()?)?.client);
        // Without the buffer, rustls would read from the socket 4 KiB at a time.
        let stream = BufReader::with_capacity(BUFFER_BYTES / 2, stream);
        let protocols = if offers_http2 { vec![ALPN_HTTP2.into(), ALPN_HTTP1.into()] } else { vec![ALPN_HTTP1.into()] };
        let secured = TlsConnector::from(client).with_alpn(protocols).connect(name, stream).await;
        let secured = secured.context(format_args!("cannot start TLS with {host}"))?;
        let is_http2 = secured.get_ref().1.alpn_protocol() == Some(ALPN_HTTP2);
        Ok((Box::new(EagerReader::new(secured)), is_http2))
    }

    /// Opens a CONNECT tunnel to `origin` through the site's proxy. No error includes the proxy's URL, which may
    /// contain a password.
    async fn tunnel(&self, proxy: &Url, origin: &Origin) -> Result<(SocketAddr, Box<dyn Io>), Error> {
        let host = Endpoint::parse(proxy.host_str().unwrap_or_default()).map_err(Error::new)?;
        let host_and_port = format!("{host}:{}", proxy.port_or_known_default().unwrap_or_default());
        let addresses: Vec<_> =
            tokio::net::lookup_host(&host_and_port).await.context("cannot find the site's proxy")?.collect();
        let (address, mut stream) = connect(&addresses).await.context("cannot connect to the site's proxy")?;
        if proxy.scheme() == "https" {
            (stream, _) = self.secure(&host, stream, false).await?;
        }
        let target = Uri::try_from(format!("{}:{}", origin.host, origin.port)).context("cannot name the server")?;
        let login = if proxy.username().is_empty() { None } else { Some(basic_auth(proxy)?) };
        Ok((address, send_connect(stream, target, login).await?))
    }
}

/// Asks the proxy at the other end of `stream` to connect to `target`, and returns the stream once it has.
///
/// The future is boxed because rustc cannot prove it `Send` inside an `async fn` that is later spawned.
fn send_connect(
    stream: Box<dyn Io>,
    target: Uri,
    login: Option<HeaderValue>,
) -> BoxFuture<'static, Result<Box<dyn Io>, Error>> {
    // `Tunnel` does not say which status a refusal had, and that is what an operator needs to know.
    let status = Arc::new(OnceLock::new());
    let first_reply = Arc::clone(&status);
    let stream: Box<dyn Io> = Box::new(InspectReader::new(stream, move |reply| {
        first_reply.get_or_init(|| StatusCode::from_bytes(reply.split(|&byte| byte == b' ').nth(1)?).ok());
    }));
    // `Tunnel` wants a connector and the proxy's URL. This connector ignores the URL and yields the open stream.
    let mut stream = Some(TokioIo::new(stream));
    let connector = tower::service_fn(move |_: Uri| {
        std::future::ready(stream.take().ok_or_else(|| std::io::Error::from(std::io::ErrorKind::NotConnected)))
    });
    let mut tunnel = Tunnel::new(Uri::default(), connector);
    if let Some(login) = login {
        tunnel = tunnel.with_auth(login);
    }
    let outcome = tunnel.oneshot(target.clone()).map(move |stream| match (stream, status.get()) {
        (Ok(stream), _) => Ok(stream.into_inner()),
        (Err(_), Some(Some(status))) if *status != StatusCode::OK => {
            Err(Error::new(format!("the site's proxy refused to connect to {target}: {status}")))
        }
        (Err(cause), _) => {
            Err(Error::with_cause(format_args!("cannot reach {target} through the site's proxy"), cause))
        }
    });
    outcome.boxed()
}

/// Returns the `Proxy-Authorization` value for the user name and password in `proxy`.
fn basic_auth(proxy: &Url) -> Result<HeaderValue, Error> {
    let login = format!("{}:{}", proxy.username(), proxy.password().unwrap_or_default());
    let encoded = STANDARD.encode(percent_decode_str(&login).collect::<Vec<_>>());
    HeaderValue::try_from(format!("Basic {encoded}")).context("cannot encode the login for the site's proxy")
}

/// Tries the addresses with staggered starts, and returns the first connection that succeeds.
async fn connect(addresses: &[SocketAddr]) -> std::io::Result<(SocketAddr, Box<dyn Io>)> {
    if addresses.is_empty() {
        return Err(std::io::ErrorKind::AddrNotAvailable.into());
    }
    let attempts = (0..).zip(addresses).map(|(index, &address)| {
        Box::pin(async move {
            if index > 0 {
                tokio::time::sleep(ATTEMPT_DELAY * index).await;
            }
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            Ok::<_, std::io::Error>((address, Box::new(stream) as Box<dyn Io>))
        })
    });
    Ok(futures_util::future::select_ok(attempts).await?.0)
}

/// Returns the site's proxy to use for `host`, if any. Settings in `host.toml` override the services' environment.
fn site_proxy(settings: &EgressSettings, host: &Endpoint) -> Result<Option<Url>, Error> {
    let variable = |name: &str| std::env::var(name).or_else(|_| std::env::var(name.to_ascii_uppercase())).ok();
    let listed = || variable("no_proxy").map(|list| list.split(',').map(Into::into).collect());
    let exceptions: Vec<String> = settings.no_proxy.clone().or_else(listed).unwrap_or_default();
    let proxy = settings.proxy.clone().or_else(|| variable("https_proxy")).unwrap_or_default();
    if proxy.is_empty() || host.is_loopback() || bypasses_proxy(&exceptions, host) {
        return Ok(None);
    }
    let url = Url::parse(&if proxy.contains("://") { proxy } else { format!("http://{proxy}") });
    match url {
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(Some(url)),
        _ => Err(Error::new("the site's proxy is not an http:// or https:// URL")),
    }
}

/// Whether an entry of `no_proxy` covers `host`. A name covers its subdomains, and a network its addresses.
fn bypasses_proxy(no_proxy: &[String], host: &Endpoint) -> bool {
    let entries: Vec<_> = no_proxy.iter().map(|entry| normalize_no_proxy_entry(entry)).collect();
    // The matcher gets a dummy proxy. It treats a URL that it cannot parse as no proxy at all, so with the real one a
    // typo would make every request go direct.
    let matcher = Matcher::builder().https("proxy.invalid").no(entries.join(",")).build();
    Uri::try_from(format!("https://{host}")).is_ok_and(|uri| matcher.intercept(&uri).is_none())
}

/// Rewrites the common spellings that [`Matcher`] does not know: `*.example.org`, `example.org.` and `[fd00::]/8`.
fn normalize_no_proxy_entry(entry: &str) -> String {
    match entry.trim() {
        // The matcher's `*` covers only names.
        "*" => "*,0.0.0.0/0,::/0".into(),
        entry => entry.trim_start_matches('*').trim_matches('.').replace(['[', ']'], ""),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_covers_subdomains_and_networks() {
        for (entry, host, expected) in [
            ("corp.test", "corp.test", true),
            (" Corp.Test. ", "a.corp.test", true),
            ("*.corp.test", "a.corp.test", true),
            ("corp.test", "notcorp.test", false),
            ("", "corp.test", false),
            ("10.0.0.0/8", "10.1.2.3", true),
            ("10.0.0.0/8", "11.1.2.3", false),
            ("[fd00::]/8", "[fd00::1]", true),
            ("*", "corp.test", true),
            ("*", "10.1.2.3", true),
            ("*", "[fd00::1]", true),
        ] {
            assert_eq!(bypasses_proxy(&[entry.into()], &Endpoint::parse(host).unwrap()), expected, "{entry} {host}");
        }
    }

    #[tokio::test]
    async fn a_proxys_refusal_is_reported_with_its_status() {
        for (status, refusal) in [("200 OK", None), ("403 <b>", Some("a.test:443: 403 Forbidden"))] {
            let (ours, mut proxy) = tokio::io::duplex(1024);
            tokio::io::AsyncWriteExt::write_all(&mut proxy, format!("HTTP/1.1 {status}\r\n\r\n").as_bytes())
                .await
                .unwrap();
            let error = send_connect(Box::new(ours), Uri::from_static("a.test:443"), None).await.err();
            let expected = refusal.map(|end| format!("the site's proxy refused to connect to {end}"));
            assert_eq!(error.map(|error| error.to_string()), expected);
        }
    }
}
