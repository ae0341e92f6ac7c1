//! The HTTP proxy for a run's programs. It intercepts TLS to the hosts of `[[net.http]]` rules, so that it can check
//! each request. For any other host the worker makes the connection, so the sandbox's rules decide.

use std::io;
use std::sync::{Arc, Mutex};

use agsh_api::http::drop_hop_by_hop;
use agsh_base::sync::lock;
use agsh_base::text;
use agsh_common::net::flag::TCP;
use agsh_ipc::run::Tier;
use agsh_policy::http::WEBSOCKET;
use agsh_policy::{Endpoint, Evaluator, Origin, Target};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt as _, TryFutureExt as _};
use http_body_util::{BodyExt as _, Full};
use hyper::body::{Body as _, Incoming};
use hyper::header::{
    CONTENT_TYPE, HOST, HeaderValue, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION, RETRY_AFTER, X_CONTENT_TYPE_OPTIONS,
};
use hyper::http::uri::Authority;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use subtle::ConstantTimeEq as _;
use tokio::io::{AsyncBufReadExt as _, AsyncRead, AsyncWrite, AsyncWriteExt as _, BufReader};
use tokio::net::TcpStream;
use tokio_rustls::LazyConfigAcceptor;

use crate::ca::RunCa;
use crate::connection::{ALPN_HTTP2, BUFFER_BYTES, Connection, MAX_STREAMS, Pool};
use crate::context::{RunContext, RunExecutor};
use crate::exchange::HttpClient;
use crate::model::ModelGateway;
use crate::outgoing::{Outgoing, SecretChoice};
use crate::recheck::{self, Recheck};
use crate::request::{Body, CLIENT_TIMEOUT, Fault, HALF_CLOSE_TIMEOUT, Via};
use crate::request_log::{log_request, refuse_malformed};
use crate::resolver::Resolver;
use crate::{grpc, hold, websocket};

/// The first bytes from a client that speaks HTTP/2 without TLS.
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0";

/// One client's connection.
struct Client {
    proxy: Arc<Proxy>,
    /// Whether the proxy has terminated TLS on this connection.
    secure: bool,
    /// The target of the CONNECT that opened this tunnel, if any. That CONNECT has already been authenticated.
    tunnel: Option<(Endpoint, u16)>,
    pool: Pool,
    /// The tunnel to start after the current response. An allowed CONNECT sets it.
    next: Mutex<Option<(OnUpgrade, Tunnel)>>,
}

enum Tunnel {
    /// A tunnel to the host of an HTTP rule. The proxy itself serves the requests inside it.
    Inspected(Endpoint, u16),
    /// A tunnel whose bytes are copied to and from this connection without being parsed.
    Opaque(TcpStream, Option<Arc<Recheck>>),
}

pub(crate) async fn serve(proxy: Arc<Proxy>, connection: TcpStream) -> io::Result<()> {
    let Some((upgrade, tunnel)) = Client::new(Arc::clone(&proxy), false, None, false).serve(connection).await? else {
        return Ok(());
    };
    let mut connection = BufReader::new(TokioIo::new(upgrade.await.map_err(io::Error::other)?));
    match tunnel {
        Tunnel::Opaque(server, recheck) => splice(connection, server, recheck.as_deref()).await,
        Tunnel::Inspected(host, port) => {
            let received = tokio::time::timeout(CLIENT_TIMEOUT, connection.fill_buf()).await??;
            let is_plain_http = received.first().is_some_and(u8::is_ascii_alphabetic);
            let is_http2 = received.starts_with(HTTP2_PREFACE);
            if is_plain_http {
                Client::new(proxy, false, Some((host, port)), is_http2).serve(connection).await.map(drop)
            } else {
                serve_tls(proxy, connection, Some((host, port))).await
            }
        }
    }
}

/// Copies bytes in both directions until the server closes, or until [`HALF_CLOSE_TIMEOUT`] after the client does. The
/// timeout keeps a server that never closes from holding the tunnel open.
async fn splice(client: impl AsyncRead + AsyncWrite, server: TcpStream, recheck: Option<&Recheck>) -> io::Result<()> {
    let (mut from_client, mut to_client) = tokio::io::split(client);
    let (from_server, mut to_server) = server.into_split();
    let mut from_server = BufReader::with_capacity(BUFFER_BYTES, from_server);
    let up = async {
        recheck::copy(recheck, &mut from_client, &mut to_server).await?;
        to_server.shutdown().await?;
        tokio::time::sleep(HALF_CLOSE_TIMEOUT).await;
        Ok(())
    };
    tokio::select! {
        down = tokio::io::copy_buf(&mut from_server, &mut to_client) => down.map(drop),
        up = up => up,
    }
}

/// Terminates TLS with a certificate from the run's CA, and serves the requests inside. If `tunnel` is `None`, the
/// client connected as if to the server itself, and SNI names the host.
pub(crate) async fn serve_tls(
    proxy: Arc<Proxy>,
    connection: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    tunnel: Option<(Endpoint, u16)>,
) -> io::Result<()> {
    let handshake = async {
        let hello = LazyConfigAcceptor::new(rustls::server::Acceptor::default(), connection).await?;
        let named = hello.client_hello().server_name().and_then(|name| Endpoint::parse(name).ok());
        let host = tunnel.as_ref().map(|(host, _)| host.clone()).or(named).filter(|host| proxy.is_proxied(host, None));
        let Some((ca, host)) = proxy.ca.as_ref().zip(host) else {
            refuse_malformed(
                &proxy.run,
                &Method::CONNECT,
                "the TLS handshake named no host of the run's HTTP rules".into(),
            )
            .await;
            return Err(io::ErrorKind::PermissionDenied.into());
        };
        hello.into_stream(ca.server_config_for(&host).map_err(io::Error::other)?).await
    };
    let connection = tokio::time::timeout(CLIENT_TIMEOUT, handshake).await??;
    let is_http2 = connection.get_ref().1.alpn_protocol() == Some(ALPN_HTTP2);
    Client::new(proxy, true, tunnel, is_http2).serve(connection).await.map(drop)
}

/// The HTTP proxy of one run.
pub(crate) struct Proxy {
    pub run: Arc<RunContext>,
    /// `None` if the run has no HTTP rules, or if its CA could not be set up.
    pub ca: Option<RunCa>,
    pub resolver: Arc<Resolver>,
    pub client: Arc<HttpClient>,
    pub model: ModelGateway,
}

impl Proxy {
    fn is_proxied(&self, host: &Endpoint, port: Option<u16>) -> bool {
        // If the rules or secrets are unavailable, treat the host as proxied. The request then fails with the reason.
        let (Ok(evaluator), Ok(vault)) = (self.run.evaluator(), self.run.vault()) else { return true };
        evaluator.sealed().http.iter().any(|rule| rule.is_for_host(host, port, &|secret| vault.origins(secret)))
    }

    /// Returns the check for a connection that the worker has made. In the bpf tier the kernel checks its packets.
    fn recheck(&self, method: &Method, target: &Target) -> Option<Arc<Recheck>> {
        let evaluator = self.run.evaluator().ok().filter(|_| self.run.tier == Tier::Landlock)?;
        let origin = target.origin.clone();
        let spared = evaluator.sealed().switches_that(|switch| switch.is_thrown_by_connecting(&origin));
        let check = move |evaluator: &Evaluator| {
            let decision = hold::decide_connection(evaluator, &origin);
            if decision.by_deny { Err(Box::new(decision)) } else { Ok(()) }
        };
        Recheck::new(&self.run, method, target, spared, Box::new(check))
    }

    /// Has the worker make a connection that the run could also have made directly, and logs the attempt.
    async fn connect_for(&self, method: &Method, target: &Target) -> Result<TcpStream, Fault> {
        let _permit = self.run.acquire_permit()?;
        let Origin { host, port, .. } = &target.origin;
        let connected = async {
            self.run.check_log()?;
            self.run.backend.connect(self.resolver.locate_for(TCP, host, *port, Via::Proxy).await?).await
        }
        .await;
        log_request(&self.run, method, target, Via::Proxy, connected.as_ref().map(|_| None)).await?;
        connected
    }
}

impl Client {
    fn new(proxy: Arc<Proxy>, secure: bool, tunnel: Option<(Endpoint, u16)>, is_http2: bool) -> Self {
        Self { proxy, secure, tunnel, pool: Pool::new(is_http2), next: Mutex::default() }
    }

    async fn serve(
        self,
        connection: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> io::Result<Option<(OnUpgrade, Tunnel)>> {
        let client = Arc::new(self);
        if client.pool.is_http2 {
            return client.serve_http2(connection).await.map(|()| None);
        }
        let shared = Arc::clone(&client);
        let service = hyper::service::service_fn(move |request| Arc::clone(&shared).answer(request));
        let mut server = hyper::server::conn::http1::Builder::new();
        server
            .timer(TokioTimer::new())
            .header_read_timeout(CLIENT_TIMEOUT)
            .max_buf_size(BUFFER_BYTES)
            .title_case_headers(true)
            .auto_date_header(false);
        server.serve_connection(TokioIo::new(connection), service).with_upgrades().await.map_err(io::Error::other)?;
        Ok(lock(&client.next).take())
    }

    /// The future is boxed because rustc cannot prove it `Send` inside an `async fn` that is later spawned.
    fn serve_http2(
        self: Arc<Self>,
        connection: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> BoxFuture<'static, io::Result<()>> {
        let mut server = hyper::server::conn::http2::Builder::new(RunExecutor(Arc::clone(&self.proxy.run)));
        server
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(u32::try_from(BUFFER_BYTES).unwrap_or(u32::MAX))
            .auto_date_header(false);
        let service = hyper::service::service_fn(move |request| Arc::clone(&self).answer(request).boxed());
        server.serve_connection(TokioIo::new(connection), service).map_err(io::Error::other).boxed()
    }

    /// Answers one request. Returning an error closes the client's connection without a response.
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> io::Result<Response<Body>> {
        if self.is_for_gateway(&request) {
            return Ok(self.proxy.model.serve_model(request, &self.pool).await);
        }
        if !self.is_authenticated(&request) {
            let mut response = text_response(
                StatusCode::PROXY_AUTHENTICATION_REQUIRED,
                "this proxy is for one run of agsh; use its HTTPS_PROXY",
            );
            response.headers_mut().insert(PROXY_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"agsh\""));
            return Ok(response);
        }
        let is_grpc = grpc::is_call(request.headers());
        match self.forward(request).await {
            // The server may have closed the kept-alive connection just as the request was sent. Close the client's
            // connection too, since only the client knows whether a retry is safe.
            Err(Fault::Failed(message)) if !self.pool.is_http2 && self.pool.has_lost_connection() => {
                Err(io::Error::other(message))
            }
            answered => Ok(answered.unwrap_or_else(|fault| fault_response(&fault, is_grpc))),
        }
    }

    fn is_for_gateway(&self, request: &Request<Incoming>) -> bool {
        let own = self.proxy.run.gateway.as_ref().map(|gateway| gateway.address.to_string());
        self.target(request).is_ok_and(|target| !target.origin.secure && Some(target.origin.authority()) == own)
    }

    fn is_authenticated(&self, request: &Request<Incoming>) -> bool {
        let password = self.proxy.run.gateway.as_ref().and_then(|gateway| gateway.password.as_ref());
        let Some(password) = password else { return true };
        if self.tunnel.is_some() {
            return true;
        }
        let given = request.headers().get(PROXY_AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let given = given.and_then(|(_, encoded)| STANDARD.decode(encoded.trim()).ok()).unwrap_or_default();
        given.ct_eq(format!("agsh:{password}").as_bytes()).into()
    }

    /// Returns the URL that a request addresses. An absolute URL overrides the tunnel's target, and it is the URL that
    /// is checked, whatever the connection was opened for.
    fn target(&self, request: &Request<Incoming>) -> Result<Target, String> {
        let uri = request.uri();
        let scheme = if self.secure { "https" } else { "http" };
        if request.method() == Method::CONNECT {
            return Target::parse(&format!("https://{}", uri.authority().ok_or("CONNECT needs a host and a port")?));
        }
        // HTTP/2 has a scheme and an authority in every request, and they are its form of the `Host` header.
        if uri.scheme().is_some() && !self.pool.is_http2 {
            return Target::parse(&uri.to_string());
        }
        let header = request.headers().get(HOST).and_then(|host| host.to_str().ok());
        let named =
            uri.authority().map(Authority::as_str).or(header).filter(|host| !host.contains(['/', '\\', '?', '#']));
        let authority = self.tunnel.as_ref().map(|(host, port)| format!("{host}:{port}")).or(named.map(Into::into));
        let path =
            uri.path_and_query().filter(|path| path.as_str().starts_with('/')).ok_or("the request has no path")?;
        Target::parse(&format!("{scheme}://{}{path}", authority.ok_or("the request names no host")?))
    }

    async fn forward(&self, mut request: Request<Incoming>) -> Result<Response<Body>, Fault> {
        let proxy = &self.proxy;
        let target = match self.target(&request) {
            Ok(target) => target,
            Err(problem) => return Err(refuse_malformed(&proxy.run, request.method(), problem).await),
        };
        let Origin { host, port, secure } = target.origin.clone();
        if !proxy.is_proxied(&host, Some(port)) && self.tunnel.is_none() {
            let _permit = proxy.run.acquire_permit()?;
            hold::connection(&proxy.run, &target.origin).await;
        }
        let is_proxied = proxy.is_proxied(&host, Some(port));
        if request.method() == Method::CONNECT && !self.secure && self.tunnel.is_none() {
            let tunnel = if is_proxied {
                Tunnel::Inspected(host, port)
            } else {
                Tunnel::Opaque(
                    proxy.connect_for(&Method::CONNECT, &target).await?,
                    proxy.recheck(&Method::CONNECT, &target),
                )
            };
            *lock(&self.next) = Some((hyper::upgrade::on(&mut request), tunnel));
            return Ok(Response::new(Body::default()));
        }
        let is_checked = is_proxied || secure;
        let is_websocket = request.method() == Method::GET
            && request.body().is_end_stream()
            && websocket::is_upgrade(request.headers());
        let mut upgrade = None;
        if is_checked && is_websocket {
            upgrade = Some(hyper::upgrade::on(&mut request));
            *request.method_mut() = WEBSOCKET.parse().unwrap_or_default();
        }
        let (parts, body) = request.into_parts();
        let body = body.map_err(Into::into).boxed();
        let mut outgoing = Outgoing {
            method: parts.method,
            target,
            headers: parts.headers,
            body,
            secret: SecretChoice::ByRule,
            via: Via::Proxy,
            upgrade,
        };
        if is_checked {
            return proxy.client.exchange(outgoing, &self.pool).await;
        }
        // No HTTP rule covers this plain HTTP request. It may be for the run's own server, from a program that sends
        // everything to HTTP_PROXY.
        let mut server = Connection::http1(proxy.connect_for(&outgoing.method, &outgoing.target).await?).await?;
        outgoing.body = recheck::body(proxy.recheck(&outgoing.method, &outgoing.target).as_ref(), outgoing.body);
        let origin = outgoing.target.origin.clone();
        let mut response = server.send(&origin, outgoing.into_request()?).await?;
        drop_hop_by_hop(response.headers_mut());
        // The closure owns the connection, which keeps it open for as long as the body exists.
        let convert_error = move |error: hyper::Error| {
            let _connection = &server;
            error.into()
        };
        Ok(response.map(|body| body.map_err(convert_error).boxed()))
    }
}

/// Builds a `text/plain` response. git shows an error's body to its user only if it has that type.
fn text_response(status: StatusCode, message: &str) -> Response<Body> {
    let body = Full::new(Bytes::from(format!("{}\n", text::printable(message))));
    let mut response = Response::new(body.map_err(Into::into).boxed());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

fn fault_response(fault: &Fault, is_grpc: bool) -> Response<Body> {
    let status = fault.status();
    let message =
        if status == StatusCode::FORBIDDEN { fault.message().into() } else { format!("agsh: {}", fault.message()) };
    if is_grpc {
        return grpc::failure(status, &text::printable(&message));
    }
    let mut response = text_response(status, &message);
    // Few clients show the body of a refused CONNECT, but most show its headers when asked to be verbose.
    let header = HeaderValue::try_from(message.chars().take(1024).flat_map(char::escape_default).collect::<String>());
    if let Ok(header) = header {
        response.headers_mut().insert("agsh-error", header);
    }
    if status == StatusCode::TOO_MANY_REQUESTS {
        response.headers_mut().insert(RETRY_AFTER, HeaderValue::from(1));
    }
    response
}
