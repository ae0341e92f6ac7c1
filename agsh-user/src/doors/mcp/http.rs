//! MCP over Streamable HTTP, for whoever has the run's token or its agent's.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use axum::body::Body;
use axum::response::{IntoResponse as _, Response};
use hyper::body::Incoming;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use rmcp::transport::streamable_http_server::session::SessionManager as _;
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use subtle::ConstantTimeEq as _;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, OnceCell, OwnedSemaphorePermit, Semaphore};
use tokio::task::AbortHandle;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::Verbs;
use super::adapter::Adapter;
use super::lines::MAX_LINE_BYTES;
use crate::broker::identities::TOKEN_PREFIX;
use crate::doors::connection::{ACCEPT_PAUSE, bearer_token};
use crate::error::lock;

pub const PATH: &str = "/mcp";
/// Twice the calls that a run may make at once. Further connections wait, once they have shown a token.
const MAX_CONNECTIONS: usize = 128;
/// Connections that have shown none. A new one displaces the oldest, so silent ones cannot shut the door.
const MAX_STRANGERS: usize = 128;
/// How long a connection may take over its handshake, or be without a request.
const PROBATION: Duration = Duration::from_secs(20);
/// Sessions of clients that initialize. They hold nothing of the run's state, so a client that loses one
/// only initializes again.
const MAX_SESSIONS: usize = 256;
const SESSION_IDLE: Duration = Duration::from_hours(12);
/// How soon what is open ends once its agent's token has.
const VOUCH_AGAIN: Duration = Duration::from_secs(2);
const SESSION_HEADER: &str = "mcp-session-id";
const LOOPBACK_NAMES: [&str; 3] = ["localhost", "127.0.0.1", "[::1]"];

/// The agent's token, if any, and the session of the request that a connection is answering.
type InUse = std::sync::Mutex<Option<(String, Option<Arc<str>>)>>;

/// Filled once a connection has shown a token.
type Place = OnceCell<Option<OwnedSemaphorePermit>>;

pub struct Settings {
    pub address: SocketAddr,
    pub token: String,
    /// Those of web pages that may call, as browsers write them.
    pub origins: Vec<String>,
    pub tls: Option<TlsAcceptor>,
}

struct Door<V: Verbs> {
    settings: Settings,
    verbs: Arc<V>,
    vouching: Mutex<()>,
    places: Arc<Semaphore>,
    sessions: Arc<LocalSessionManager>,
    service: StreamableHttpService<Adapter<V>, LocalSessionManager>,
}

impl Settings {
    pub fn scheme(&self) -> &'static str {
        if self.tls.is_some() { "https" } else { "http" }
    }

    /// The door serves no page, so no page can have its own origin, and that is safe to let in.
    fn admits(&self, origin: &HeaderValue) -> bool {
        let own = LOOPBACK_NAMES.map(|name| format!("{}://{name}:{}", self.scheme(), self.address.port()));
        own.iter().chain(&self.origins).any(|allowed| origin == allowed)
    }
}

/// Serves until the future is dropped.
pub async fn serve(verbs: impl Verbs, listener: TcpListener, settings: Settings) -> Infallible {
    let config = StreamableHttpServerConfig::default()
        .with_max_request_body_bytes(MAX_LINE_BYTES.try_into().unwrap_or(usize::MAX));
    // With TLS, the certificate shows that the name is this host's, which a name that was rebound cannot.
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
    sessions.session_config.keep_alive = Some(SESSION_IDLE);
    let (sessions, verbs) = (Arc::new(sessions), Arc::new(verbs));
    let shared = Arc::clone(&verbs);
    let adapter = move || Ok(Adapter::new(Arc::clone(&shared), &CancellationToken::new()));
    let door = Arc::new(Door {
        service: StreamableHttpService::new(adapter, Arc::clone(&sessions), config),
        verbs,
        vouching: Mutex::new(()),
        places: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
        sessions,
        settings,
    });
    let mut strangers = VecDeque::<(Weak<Place>, AbortHandle)>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        strangers.retain(|(place, _)| place.upgrade().is_some_and(|place| !place.initialized()));
        if strangers.len() >= MAX_STRANGERS {
            strangers.pop_front().into_iter().for_each(|(_, oldest)| oldest.abort());
        }
        let (door, place) = (Arc::clone(&door), Arc::new(Place::new()));
        let known = Arc::downgrade(&place);
        strangers.push_back((known, tokio::spawn(async move { door.open(stream, &place).await }).abort_handle()));
        // One that has already sent its token gets to show it.
        tokio::task::yield_now().await;
    }
}

impl<V: Verbs> Door<V> {
    async fn open(&self, stream: TcpStream, place: &Place) {
        let _ = stream.set_nodelay(true);
        match &self.settings.tls {
            None => self.converse(stream, place).await,
            Some(tls) => {
                if let Ok(Ok(stream)) = tokio::time::timeout(PROBATION, tls.accept(stream)).await {
                    self.converse(stream, place).await;
                }
            }
        }
    }

    async fn converse(&self, stream: impl AsyncRead + AsyncWrite + Unpin, place: &Place) {
        let in_use = InUse::default();
        let service = hyper::service::service_fn(|request: Request<Incoming>| async {
            let token = bearer_token(request.headers()).filter(|token| token.starts_with(TOKEN_PREFIX));
            let session = request.headers().get(SESSION_HEADER).and_then(|id| id.to_str().ok()).map(Arc::from);
            let shown = token.map(|token| (token.to_owned(), session));
            // Only a request that was let in may have its session ended.
            *lock(&in_use) = token.map(|token| (token.to_owned(), None));
            let response = self.answer(request, place).await;
            *lock(&in_use) = shown.filter(|_| response.status().is_success());
            Ok::<_, Infallible>(response)
        });
        let mut http = hyper::server::conn::http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(PROBATION);
        tokio::select! {
            // A client that breaks the protocol has been told so.
            _ = http.serve_connection(TokioIo::new(stream), service) => {}
            () = self.lapsed(&in_use) => {}
        }
    }

    /// Finishes once an agent's token that was let in no longer would be. Its calls end with the connection or, in
    /// the era that has them, with the session.
    async fn lapsed(&self, in_use: &InUse) {
        loop {
            tokio::time::sleep(VOUCH_AGAIN).await;
            let Some((token, session)) = lock(in_use).clone() else { continue };
            if self.vouch(&token).await.is_err() {
                if let Some(session) = session {
                    let _ = self.sessions.close_session(&session).await;
                }
                return;
            }
        }
    }

    async fn vouch(&self, token: &str) -> Result<(), String> {
        // One at a time, so that strangers cannot take up the run's connections to the broker.
        let _turn = self.vouching.lock().await;
        self.verbs.vouch(token).await
    }

    async fn answer(&self, request: Request<Incoming>, place: &Place) -> Response {
        let mut origins = request.headers().get_all(header::ORIGIN).iter();
        if !origins.all(|origin| self.settings.admits(origin)) {
            return refusal(StatusCode::FORBIDDEN, "this Origin may not call; `agsh mcp --allow-origin` lets one in");
        }
        let origin = request.headers().get(header::ORIGIN).cloned();
        let mut response = self.answer_origin(request, place).await;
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
            Some(token) if token.starts_with(TOKEN_PREFIX) => self.vouch(token).await,
            _ => Err("send the token that `agsh mcp --http` printed, as `Authorization: Bearer TOKEN`".into()),
        }
    }

    async fn answer_origin(&self, request: Request<Incoming>, place: &Place) -> Response {
        let headers = request.headers();
        if request.uri().path().trim_end_matches('/') != PATH {
            return refusal(StatusCode::NOT_FOUND, "MCP is at /mcp");
        }
        // A browser asks first, and without the token.
        if request.method() == Method::OPTIONS {
            let methods = (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE");
            let allowed =
                [methods, (header::ACCESS_CONTROL_ALLOW_HEADERS, "authorization, *"), (header::CONNECTION, "close")];
            return (StatusCode::NO_CONTENT, allowed).into_response();
        }
        if let Err(why) = self.check_token(headers).await {
            return ([(header::WWW_AUTHENTICATE, "Bearer realm=\"agsh\"")], refusal(StatusCode::UNAUTHORIZED, why))
                .into_response();
        }
        place.get_or_init(|| async { Arc::clone(&self.places).acquire_owned().await.ok() }).await;
        // Only a request of the era with no sessions names its method in a header.
        let may_open_one = !headers.contains_key(SESSION_HEADER) && !headers.contains_key("mcp-method");
        if may_open_one && self.sessions.sessions.read().await.len() >= MAX_SESSIONS {
            return refusal(StatusCode::SERVICE_UNAVAILABLE, "too many sessions are open; end one with DELETE");
        }
        self.service.handle(request).await.map(Body::new)
    }
}

/// It closes the connection, so that a stranger cannot hold a place by asking again and again.
fn refusal(status: StatusCode, why: impl Into<String>) -> Response {
    (status, [(header::CONNECTION, "close")], why.into()).into_response()
}
