//! The human door's HTTP server: the board, its JSON API, chat and webhooks.

pub(crate) mod api;
pub(crate) mod assets;
pub(crate) mod chat;
pub(crate) mod guard;
pub(crate) mod hooks;
pub(crate) mod reply;
pub(crate) mod requests;
pub(crate) mod state;

use std::sync::Arc;

use axum::extract::DefaultBodyLimit;
use axum::handler::Handler;
use axum::http::StatusCode;
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{self, MethodRouter};
use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::sync::mpsc;
use tower::ServiceExt as _;

use crate::connection::{AUTH_TIMEOUT, Caller, Connection};
use crate::http::reply::HttpError;
use crate::http::state::ListenerState;

/// A typical body contains a token, or a few numbers and a note.
const MAX_BODY_BYTES: usize = 16 << 10;
/// Generous, because a browser sends the cookies of every server on the host.
const MAX_HEAD_BYTES: usize = 64 << 10;

struct Route {
    method: &'static str,
    path: &'static str,
    handler: MethodRouter<ListenerState>,
}

fn get<T: 'static>(path: &'static str, handler: impl Handler<T, ListenerState>) -> Route {
    Route { method: "GET", path, handler: routing::get(handler) }
}

fn post<T: 'static>(path: &'static str, handler: impl Handler<T, ListenerState>) -> Route {
    Route { method: "POST", path, handler: routing::post(handler) }
}

impl Route {
    fn with_body_limit(self, bytes: usize) -> Self {
        Self { handler: self.handler.layer(DefaultBodyLimit::max(bytes)), ..self }
    }
}

/// Returns three groups of routes: public ones, those that require a principal, and webhooks.
fn routes() -> [Vec<Route>; 3] {
    let open = vec![get("/", assets::page), get("/assets/{name}", assets::asset), post("/api/v1/login", guard::log_in)];
    let guarded = vec![
        post("/api/v1/logout", guard::log_out),
        get("/metrics", api::metrics),
        get("/api/v1/me", api::me),
        get("/api/v1/routes", async || reply::json(&index())),
        get("/api/v1/stream", api::stream),
        get("/api/v1/runs", api::runs),
        get("/api/v1/runs/{id}", api::run),
        get("/api/v1/runs/{id}/events", api::timeline),
        get("/api/v1/runs/{id}/changes", api::changes),
        get("/api/v1/runs/{id}/diff/{other}", api::diff),
        post("/api/v1/runs/{id}/pause", api::set_paused::<true>),
        post("/api/v1/runs/{id}/resume", api::set_paused::<false>),
        post("/api/v1/runs/{id}/kill", api::kill),
        get("/api/v1/requests", requests::list),
        post("/api/v1/requests/{id}/approve", requests::approve),
        post("/api/v1/requests/{id}/refuse", requests::refuse),
        post("/api/v1/requests/{id}/revoke", requests::revoke),
        get("/api/v1/chat", chat::terms),
        post("/", chat::answer).with_body_limit(chat::MAX_BODY_BYTES),
        post("/chat/stream", chat::stream).with_body_limit(chat::MAX_BODY_BYTES),
    ];
    [open, guarded, vec![post("/hooks/{uid}/{name}", hooks::call).with_body_limit(agsh_broker::MAX_BODY_BYTES)]]
}

fn index() -> Vec<String> {
    routes().iter().flatten().map(|route| format!("{} {}", route.method, route.path)).collect()
}

fn router(state: ListenerState) -> Router {
    let add = |router: Router<ListenerState>, route: Route| router.route(route.path, route.handler);
    let [open, guarded, hooks] = routes().map(|routes| routes.into_iter().fold(Router::new(), add));
    open.merge(guarded.route_layer(from_fn_with_state(state.clone(), guard::identify)))
        .fallback(async || HttpError(StatusCode::NOT_FOUND, "there is no such route".into()))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(from_fn_with_state(state.clone(), guard::check_origin))
        .merge(hooks)
        .layer(from_fn(guard::add_headers))
        .with_state(state)
}

pub(crate) async fn serve(mut connections: mpsc::Receiver<Connection>, state: ListenerState) {
    let router = router(state);
    while let Some(connection) = connections.recv().await {
        let Caller::Remote(remote) = &connection.caller else { continue };
        let router = router.clone().layer(Extension(Arc::clone(remote)));
        let service = hyper::service::service_fn(move |request| router.clone().oneshot(request));
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(AUTH_TIMEOUT).max_buf_size(MAX_HEAD_BYTES);
        // Connection errors are ignored here. The client sees them and reports them.
        tokio::spawn(http.serve_connection(TokioIo::new(connection), service));
    }
}
