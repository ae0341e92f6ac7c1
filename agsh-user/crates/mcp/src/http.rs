//! Serves MCP over Streamable HTTP. Clients authenticate with the token that `agsh mcp --http` prints, or with a token
//! of the run's agent identity.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use agsh_api::agent_socket::SILENT_ERROR;
use agsh_api::constants::TOKEN_PREFIX;
use agsh_api::http::{ACCEPT_RETRY_DELAY, bearer_token};
use agsh_api::result_limit::ResultLimit;
use agsh_base::sync::lock;
use axum::body::Body;
use axum::response::{IntoResponse as _, Response};
use http_body_util::{BodyExt as _, Full};
use hyper::body::{Body as _, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use rmcp::transport::streamable_http_server::session::SessionManager as _;
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use subtle::ConstantTimeEq as _;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;
use tokio::time::Instant;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::adapter::Adapter;
use crate::body::{self, ReadError};
use crate::limiter::{self, RequestLimiter};
use crate::lines::{self, Line, MAX_MESSAGE_BYTES};
use crate::verbs::Verbs;

pub const PATH: &str = "/mcp";
/// Together with the connections to the broker, this stays under the usual limit of 1,024 fds. Further connections wait
/// in the listen queue.
const MAX_CONNECTIONS: usize = 896;
/// The limit on connections that have not sent a valid token. A new one evicts the oldest, so idle connections cannot
/// lock out real clients.
const MAX_UNAUTHENTICATED: usize = 128;
/// How long a new connection is protected from eviction. A client that makes many concurrent calls opens all its
/// connections before it sends a token on any.
const EVICTION_GRACE: Duration = Duration::from_secs(1);
/// The timeout for the TLS handshake, and for the headers of each request. The latter also closes idle connections.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// The limit on sessions of clients that use `initialize`. A session holds none of the run's state, so a client that
/// loses one only has to initialize again.
const MAX_SESSIONS: usize = 256;
const SESSION_IDLE_TIMEOUT: Duration = Duration::from_hours(12);
/// How often an open connection's agent token is checked again. This bounds how long calls outlive an expired or
/// revoked token.
const TOKEN_RECHECK_INTERVAL: Duration = Duration::from_secs(2);
const SESSION_HEADER: &str = "mcp-session-id";
const LOOPBACK_NAMES: [&str; 3] = ["localhost", "127.0.0.1", "[::1]"];

/// The agent token and session id of a connection's latest request. `None` if it did not use an agent token.
type ActiveRequest = std::sync::Mutex<Option<(String, Option<Arc<str>>)>>;

pub struct Settings {
    pub address: SocketAddr,
    pub token: String,
    /// The origins of web pages that may call the server, in the form of the `Origin` header.
    pub origins: Vec<String>,
    pub tls: Option<TlsAcceptor>,
    /// The maximum size of a result. If `None`, it is chosen from each client's name.
    pub result_limit: Option<ResultLimit>,
}

struct HttpServer<V: Verbs> {
    settings: Settings,
    verbs: Arc<V>,
    limiter: RequestLimiter,
    sessions: Arc<LocalSessionManager>,
    service: StreamableHttpService<Adapter<V>, LocalSessionManager>,
}

impl Settings {
    pub fn scheme(&self) -> &'static str {
        if self.tls.is_some() { "https" } else { "http" }
    }

    /// Returns whether `origin` is allowed. The server's own loopback origins always are. That is safe because it
    /// serves no web page, so no page can have them.
    fn allows_origin(&self, origin: &HeaderValue) -> bool {
        let own = LOOPBACK_NAMES.map(|name| format!("{}://{name}:{}", self.scheme(), self.address.port()));
        own.iter().chain(&self.origins).any(|allowed| origin == allowed)
    }
}

/// Serves MCP on `listener` until the future is dropped.
pub async fn serve(verbs: impl Verbs, listener: TcpListener, settings: Settings) -> Infallible {
    let config = StreamableHttpServerConfig::default().with_max_request_body_bytes(MAX_MESSAGE_BYTES);
    // Checking the Host header prevents DNS rebinding. With TLS, the certificate already proves that the name belongs
    // to this host.
    let config = if settings.tls.is_some() {
        config.disable_allowed_hosts()
    } else {
        config.with_allowed_hosts([
            "localhost".into(),
            "127.0.0.1".into(),
            "::1".into(),
            settings.address.ip().to_string(),
        ])
    };
    let mut sessions = LocalSessionManager::default();
    sessions.session_config.keep_alive = Some(SESSION_IDLE_TIMEOUT);
    let sessions = Arc::new(sessions);
    let verbs = Arc::new(verbs);
    let shared = Arc::clone(&verbs);
    let limit = settings.result_limit;
    let adapter = move || Ok(Adapter::new(Arc::clone(&shared), limit, &CancellationToken::new()));
    let server = Arc::new(HttpServer {
        service: StreamableHttpService::new(adapter, Arc::clone(&sessions), config),
        verbs,
        limiter: RequestLimiter::default(),
        sessions,
        settings,
    });
    let mut unauthenticated = VecDeque::<Unauthenticated>::new();
    let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let permit = Arc::clone(&connections).acquire_owned().await;
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        evict_if_full(&mut unauthenticated).await;
        let server = Arc::clone(&server);
        let authenticated = CancellationToken::new();
        let on_authenticated = authenticated.clone();
        let task = tokio::spawn(async move {
            let _permit = permit;
            let _cancel_on_exit = on_authenticated.clone().drop_guard();
            server.handle_connection(stream, &on_authenticated).await;
        });
        unauthenticated.push_back(Unauthenticated { authenticated, since: Instant::now(), task: task.abort_handle() });
    }
}

/// A connection that may be evicted until it sends a valid token.
struct Unauthenticated {
    /// Cancelled when the connection sends a valid token, or closes.
    authenticated: CancellationToken,
    since: Instant,
    task: AbortHandle,
}

/// At the limit, waits for the oldest connection's grace period to end, and closes it unless it has authenticated.
async fn evict_if_full(unauthenticated: &mut VecDeque<Unauthenticated>) {
    unauthenticated.retain(|connection| !connection.authenticated.is_cancelled());
    if unauthenticated.len() < MAX_UNAUTHENTICATED {
        return;
    }
    let Some(oldest) = unauthenticated.pop_front() else { return };
    if tokio::time::timeout_at(oldest.since + EVICTION_GRACE, oldest.authenticated.cancelled()).await.is_err() {
        oldest.task.abort();
    }
}

impl<V: Verbs> HttpServer<V> {
    async fn handle_connection(&self, stream: TcpStream, authenticated: &CancellationToken) {
        let _ = stream.set_nodelay(true);
        match &self.settings.tls {
            None => self.serve_http(stream, authenticated).await,
            Some(tls) => {
                if let Ok(Ok(stream)) = tokio::time::timeout(REQUEST_TIMEOUT, tls.accept(stream)).await {
                    self.serve_http(stream, authenticated).await;
                }
            }
        }
    }

    async fn serve_http(&self, stream: impl AsyncRead + AsyncWrite + Unpin, authenticated: &CancellationToken) {
        let active = ActiveRequest::default();
        let service = hyper::service::service_fn(|request: Request<Incoming>| async {
            let token = bearer_token(request.headers()).filter(|token| token.starts_with(TOKEN_PREFIX));
            let session = request.headers().get(SESSION_HEADER).and_then(|id| id.to_str().ok()).map(Arc::from);
            let credentials = token.map(|token| (token.to_owned(), session));
            // Record the session only after the request succeeds. Otherwise a bad token could close someone else's
            // session.
            *lock(&active) = token.map(|token| (token.to_owned(), None));
            let response = self.handle_request(request, authenticated).await;
            *lock(&active) = if response.status().is_success() { credentials } else { None };
            Ok::<_, Infallible>(response)
        });
        let mut http = hyper::server::conn::http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(REQUEST_TIMEOUT);
        tokio::select! {
            // Ignore protocol errors, which hyper has already reported to the client.
            _ = http.serve_connection(TokioIo::new(stream), service) => {}
            () = self.wait_for_token_expiry(&active) => {}
        }
    }

    /// Completes when the connection's agent token stops being valid. Calls made without a session end with the
    /// connection. Calls in a session would outlive it, so the session is closed too.
    async fn wait_for_token_expiry(&self, active: &ActiveRequest) {
        loop {
            tokio::time::sleep(TOKEN_RECHECK_INTERVAL).await;
            let Some((token, session)) = lock(active).clone() else { continue };
            if self.verbs.verify_token(&token).await.is_err() {
                if let Some(session) = session {
                    let _ = self.sessions.close_session(&session).await;
                }
                return;
            }
        }
    }

    async fn handle_request(&self, request: Request<Incoming>, authenticated: &CancellationToken) -> Response {
        let mut origins = request.headers().get_all(header::ORIGIN).iter();
        if !origins.all(|origin| self.settings.allows_origin(origin)) {
            return refusal(StatusCode::FORBIDDEN, "this Origin may not call; `agsh mcp --allow-origin` lets one in");
        }
        let origin = request.headers().get(header::ORIGIN).cloned();
        let mut response = self.handle_allowed_origin(request, authenticated).await;
        if let Some(origin) = origin {
            response.headers_mut().extend([
                (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin),
                (header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static(SESSION_HEADER)),
                (header::VARY, HeaderValue::from_static("origin")),
            ]);
        }
        response
    }

    async fn check_token(&self, headers: &HeaderMap) -> Result<(), String> {
        match bearer_token(headers) {
            Some(token) if token.as_bytes().ct_eq(self.settings.token.as_bytes()).into() => Ok(()),
            Some(token) if token.starts_with(TOKEN_PREFIX) => self.verbs.verify_token(token).await,
            _ => Err("send the token that `agsh mcp --http` printed, as `Authorization: Bearer TOKEN`".into()),
        }
    }

    async fn handle_allowed_origin(&self, request: Request<Incoming>, authenticated: &CancellationToken) -> Response {
        let headers = request.headers();
        if request.uri().path().trim_end_matches('/') != PATH {
            return refusal(StatusCode::NOT_FOUND, "MCP is at /mcp");
        }
        // Browsers send CORS preflight requests without the token.
        if request.method() == Method::OPTIONS {
            let methods = (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE");
            let allowed =
                [methods, (header::ACCESS_CONTROL_ALLOW_HEADERS, "authorization, *"), (header::CONNECTION, "close")];
            return (StatusCode::NO_CONTENT, allowed).into_response();
        }
        if let Err(why) = self.check_token(headers).await {
            // Clients discard their token on a 401, so report an unresponsive broker as 503.
            if why.starts_with(SILENT_ERROR) {
                return refusal(StatusCode::SERVICE_UNAVAILABLE, why);
            }
            return ([(header::WWW_AUTHENTICATE, "Bearer realm=\"agsh\"")], refusal(StatusCode::UNAUTHORIZED, why))
                .into_response();
        }
        authenticated.cancel();
        // Only requests of the sessionless protocol have the `mcp-method` header.
        let may_open_session = !headers.contains_key(SESSION_HEADER) && !headers.contains_key("mcp-method");
        if may_open_session && self.sessions.sessions.read().await.len() >= MAX_SESSIONS {
            return refusal(StatusCode::SERVICE_UNAVAILABLE, "too many sessions are open; end one with DELETE");
        }
        self.handle_message(request).await
    }

    async fn handle_message(&self, request: Request<Incoming>) -> Response {
        let (head, body) = request.into_parts();
        let has_session = head.headers.contains_key(SESSION_HEADER);
        let announced = body.size_hint().upper().and_then(|bytes| usize::try_from(bytes).ok());
        let permit = self.limiter.acquire(announced.unwrap_or(usize::MAX).min(MAX_MESSAGE_BYTES)).await;
        let message = match body::read(body).await {
            Ok(message) => message,
            Err(ReadError::TooLarge(id)) => {
                return body::error(StatusCode::PAYLOAD_TOO_LARGE, lines::too_large(), id, has_session);
            }
            Err(ReadError::Broken) => return refusal(StatusCode::BAD_REQUEST, "the request did not arrive whole"),
        };
        let permit = limiter::shrink(permit, message.len());
        let response = self.service.handle(Request::from_parts(head, Full::new(message.clone()))).await;
        if matches!(response.status(), StatusCode::BAD_REQUEST | StatusCode::UNSUPPORTED_MEDIA_TYPE)
            && let Line::Refused(error, id @ Some(_)) = lines::parse(&message)
        {
            return body::error(StatusCode::BAD_REQUEST, error, id, has_session);
        }
        // Hold the permit until the whole response body has been sent.
        let hold_permit = move |frame| {
            let _ = &permit;
            frame
        };
        response.map(|body| Body::new(body.map_frame(hold_permit)))
    }
}

/// Builds an error response that closes the connection, so that an unauthenticated client cannot keep one open by
/// repeating requests.
fn refusal(status: StatusCode, why: impl Into<String>) -> Response {
    (status, [(header::CONNECTION, "close")], why.into()).into_response()
}
