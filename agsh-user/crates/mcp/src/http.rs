//! MCP over Streamable HTTP, for whoever has the run's token or its agent's.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use agsh_api::agent_socket::SILENT_ERROR;
use agsh_api::constants::TOKEN_PREFIX;
use agsh_api::http::{ACCEPT_PAUSE, bearer_token};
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
use crate::body::{self, Unread};
use crate::lines::{self, Line, MAX_MESSAGE_BYTES};
use crate::room::{self, Room};
use crate::verbs::Verbs;

pub const PATH: &str = "/mcp";
/// With those to the broker, this stays under the usual limit of 1,024 descriptors. Further ones wait to be accepted.
const MAX_CONNECTIONS: usize = 896;
/// Connections that have shown no token. A new one displaces the oldest, so silent ones cannot shut the door.
const MAX_STRANGERS: usize = 128;
/// How long a connection has to show one before it can be displaced. A client that makes many calls at once opens
/// all its connections first.
const GRACE: Duration = Duration::from_secs(1);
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

pub struct Settings {
    pub address: SocketAddr,
    pub token: String,
    /// Those of web pages that may call, as browsers write them.
    pub origins: Vec<String>,
    pub tls: Option<TlsAcceptor>,
    /// With none, each client's name decides.
    pub result_limit: Option<ResultLimit>,
}

struct Door<V: Verbs> {
    settings: Settings,
    verbs: Arc<V>,
    room: Room,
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
    let config = StreamableHttpServerConfig::default().with_max_request_body_bytes(MAX_MESSAGE_BYTES);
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
    let sessions = Arc::new(sessions);
    let verbs = Arc::new(verbs);
    let shared = Arc::clone(&verbs);
    let limit = settings.result_limit;
    let adapter = move || Ok(Adapter::new(Arc::clone(&shared), limit, &CancellationToken::new()));
    let door = Arc::new(Door {
        service: StreamableHttpService::new(adapter, Arc::clone(&sessions), config),
        verbs,
        room: Room::default(),
        sessions,
        settings,
    });
    let mut strangers = VecDeque::<Stranger>::new();
    let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let permit = Arc::clone(&connections).acquire_owned().await;
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        make_room(&mut strangers).await;
        let door = Arc::clone(&door);
        let known = CancellationToken::new();
        let shown = known.clone();
        let task = tokio::spawn(async move {
            let _permit = permit;
            let _cancel_on_exit = shown.clone().drop_guard();
            door.open(stream, &shown).await;
        });
        strangers.push_back(Stranger { known, since: Instant::now(), task: task.abort_handle() });
    }
}

struct Stranger {
    /// Cancelled once the connection has shown a token, or has ended.
    known: CancellationToken,
    since: Instant,
    task: AbortHandle,
}

async fn make_room(strangers: &mut VecDeque<Stranger>) {
    strangers.retain(|stranger| !stranger.known.is_cancelled());
    if strangers.len() < MAX_STRANGERS {
        return;
    }
    let Some(oldest) = strangers.pop_front() else { return };
    if tokio::time::timeout_at(oldest.since + GRACE, oldest.known.cancelled()).await.is_err() {
        oldest.task.abort();
    }
}

impl<V: Verbs> Door<V> {
    async fn open(&self, stream: TcpStream, known: &CancellationToken) {
        let _ = stream.set_nodelay(true);
        match &self.settings.tls {
            None => self.converse(stream, known).await,
            Some(tls) => {
                if let Ok(Ok(stream)) = tokio::time::timeout(PROBATION, tls.accept(stream)).await {
                    self.converse(stream, known).await;
                }
            }
        }
    }

    async fn converse(&self, stream: impl AsyncRead + AsyncWrite + Unpin, known: &CancellationToken) {
        let in_use = InUse::default();
        let service = hyper::service::service_fn(|request: Request<Incoming>| async {
            let token = bearer_token(request.headers()).filter(|token| token.starts_with(TOKEN_PREFIX));
            let session = request.headers().get(SESSION_HEADER).and_then(|id| id.to_str().ok()).map(Arc::from);
            let shown = token.map(|token| (token.to_owned(), session));
            // Only a request that was let in may have its session ended.
            *lock(&in_use) = token.map(|token| (token.to_owned(), None));
            let response = self.answer(request, known).await;
            *lock(&in_use) = if response.status().is_success() { shown } else { None };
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
            if self.verbs.vouch(&token).await.is_err() {
                if let Some(session) = session {
                    let _ = self.sessions.close_session(&session).await;
                }
                return;
            }
        }
    }

    async fn answer(&self, request: Request<Incoming>, known: &CancellationToken) -> Response {
        let mut origins = request.headers().get_all(header::ORIGIN).iter();
        if !origins.all(|origin| self.settings.admits(origin)) {
            return refusal(StatusCode::FORBIDDEN, "this Origin may not call; `agsh mcp --allow-origin` lets one in");
        }
        let origin = request.headers().get(header::ORIGIN).cloned();
        let mut response = self.answer_origin(request, known).await;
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
            Some(token) if token.starts_with(TOKEN_PREFIX) => self.verbs.vouch(token).await,
            _ => Err("send the token that `agsh mcp --http` printed, as `Authorization: Bearer TOKEN`".into()),
        }
    }

    async fn answer_origin(&self, request: Request<Incoming>, known: &CancellationToken) -> Response {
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
            // A client that is told 401 throws its token away.
            if why.starts_with(SILENT_ERROR) {
                return refusal(StatusCode::SERVICE_UNAVAILABLE, why);
            }
            return ([(header::WWW_AUTHENTICATE, "Bearer realm=\"agsh\"")], refusal(StatusCode::UNAUTHORIZED, why))
                .into_response();
        }
        known.cancel();
        // Only a request of the era with no sessions names its method in a header.
        let may_open_one = !headers.contains_key(SESSION_HEADER) && !headers.contains_key("mcp-method");
        if may_open_one && self.sessions.sessions.read().await.len() >= MAX_SESSIONS {
            return refusal(StatusCode::SERVICE_UNAVAILABLE, "too many sessions are open; end one with DELETE");
        }
        self.answer_message(request).await
    }

    async fn answer_message(&self, request: Request<Incoming>) -> Response {
        let (head, body) = request.into_parts();
        let has_session = head.headers.contains_key(SESSION_HEADER);
        let announced = body.size_hint().upper().and_then(|bytes| usize::try_from(bytes).ok());
        let place = self.room.take(announced.unwrap_or(usize::MAX).min(MAX_MESSAGE_BYTES)).await;
        let message = match body::read(body).await {
            Ok(message) => message,
            Err(Unread::TooLarge(id)) => {
                return body::error(StatusCode::PAYLOAD_TOO_LARGE, lines::too_large(), id, has_session);
            }
            Err(Unread::Broken) => return refusal(StatusCode::BAD_REQUEST, "the request did not arrive whole"),
        };
        let place = room::shrink(place, message.len());
        let response = self.service.handle(Request::from_parts(head, Full::new(message.clone()))).await;
        if matches!(response.status(), StatusCode::BAD_REQUEST | StatusCode::UNSUPPORTED_MEDIA_TYPE)
            && let Line::Refused(error, id @ Some(_)) = lines::parse(&message)
        {
            return body::error(StatusCode::BAD_REQUEST, error, id, has_session);
        }
        // The request keeps its place until the last of its answer is sent.
        let keep_place = move |frame| {
            let _ = &place;
            frame
        };
        response.map(|body| Body::new(body.map_frame(keep_place)))
    }
}

/// It closes the connection, so that a stranger cannot hold a place by asking again and again.
fn refusal(status: StatusCode, why: impl Into<String>) -> Response {
    (status, [(header::CONNECTION, "close")], why.into()).into_response()
}
