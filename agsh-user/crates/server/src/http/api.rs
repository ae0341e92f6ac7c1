//! The routes for runs and their events. They only translate requests, and [`agsh_broker::ControlApi`] authorizes and
//! executes them.

use std::convert::Infallible;
use std::time::Duration;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{self, Event};
use agsh_api::render;
use agsh_broker::{BoardUpdate, ControlError, EventSearch, Principal, RunDetails, Scope, Show};
use axum::Extension;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use axum::http::HeaderMap;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse as _, Response};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_stream::StreamExt as _;

use crate::http::reply::{self, Reply};
use crate::http::state::ListenerState;

/// How often an idle stream gets a comment, by which the board tells a quiet broker from a hung one.
const HEARTBEAT: Duration = Duration::from_secs(2);

pub(crate) type Authenticated = Extension<Principal>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct EventQuery {
    /// The sequence number of the last timeline event to return.
    through: Option<u64>,
    /// Whether to include events for accesses that the kernel allowed.
    #[serde(default)]
    allowed: bool,
    #[serde(default)]
    show: Show,
    #[serde(default)]
    search: String,
}

#[derive(Deserialize)]
pub(crate) struct RunsQuery {
    #[serde(default)]
    search: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ChangesQuery {
    path: Option<String>,
}

/// Returns an event in the command line's JSON format, with a one-line `summary` added and the run's manifest removed.
/// A call's start also gets `subject`, and its end `failure`.
fn event_json(mut event: Event) -> Value {
    if let Some(Kind::RunStarted(started)) = &mut event.kind {
        started.manifest.clear();
    }
    let mut value = json!(event);
    value["summary"] = json!(event.kind.as_ref().map(|kind| render::details(&event, kind)).unwrap_or_default());
    match &event.kind {
        Some(Kind::CallStarted(call)) => value["subject"] = render::call_subject(call).into(),
        Some(Kind::CallEnded(call)) => value["failure"] = render::call_failure(call).into(),
        _ => {}
    }
    value
}

pub(crate) async fn me(Extension(principal): Authenticated) -> Response {
    let scopes = Scope::ALL.iter().filter(|(scope, _)| principal.require_scope(*scope).is_ok()).map(|(_, name)| name);
    reply::json(&json!({
        "name": principal.name,
        "uid": principal.uid,
        "reads_all": principal.reads_all,
        "approves": principal.approves,
        "scopes": scopes.collect::<Vec<_>>(),
        "expires": principal.token.as_ref().map(|token| proto::rfc3339(token.expires_unix_nano, 0)),
    }))
}

pub(crate) async fn runs(
    State(state): State<ListenerState>,
    Extension(principal): Authenticated,
    query: Result<Query<RunsQuery>, QueryRejection>,
) -> Reply {
    // Past runs are read from the log, so listing them needs the scope to read events.
    let with_past = principal.require_scope(Scope::EventsRead).is_ok();
    Ok(reply::json(&state.control.runs(&principal, with_past, &query?.search).await?))
}

pub(crate) async fn changes(
    State(state): State<ListenerState>,
    Extension(principal): Authenticated,
    Path(id): Path<String>,
    query: Result<Query<ChangesQuery>, QueryRejection>,
) -> Reply {
    Ok(reply::json(&state.control.changes(&principal, &id, query?.0.path).await?))
}

pub(crate) async fn run(
    State(state): State<ListenerState>,
    Extension(principal): Authenticated,
    Path(id): Path<String>,
) -> Reply {
    let RunDetails { run, manifest, not_enforced, spent } = state.control.run_details(&principal, &id).await?;
    let manifest =
        serde_json::from_str::<Value>(&manifest).map_err(|error| ControlError::Damaged(error.to_string()))?;
    Ok(reply::json(&json!({ "run": run, "manifest": manifest, "not_enforced": not_enforced, "spent": spent })))
}

pub(crate) async fn timeline(
    State(state): State<ListenerState>,
    Extension(principal): Authenticated,
    Path(id): Path<String>,
    query: Result<Query<EventQuery>, QueryRejection>,
) -> Reply {
    let EventQuery { through, allowed, show, search } = query?.0;
    let search = EventSearch::new(show, &search)?;
    let events = state.control.timeline(&principal, &id, through.unwrap_or(u64::MAX), allowed, search).await?;
    Ok(reply::json(&events.into_iter().map(event_json).collect::<Vec<_>>()))
}

pub(crate) async fn diff(
    State(state): State<ListenerState>,
    Extension(principal): Authenticated,
    Path((a, b)): Path<(String, String)>,
) -> Reply {
    Ok(reply::json(&state.control.diff(&principal, a, b).await?))
}

pub(crate) async fn metrics(State(state): State<ListenerState>, Extension(principal): Authenticated) -> Reply {
    let media_type = [(axum::http::header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")];
    Ok((media_type, state.control.metrics(&principal).await?).into_response())
}

pub(crate) async fn set_paused<const PAUSED: bool>(
    State(state): State<ListenerState>,
    Extension(principal): Authenticated,
    Path(id): Path<String>,
) -> Reply {
    Ok(reply::json(&state.control.set_paused(&principal, &id, PAUSED).await?))
}

pub(crate) async fn kill(
    State(state): State<ListenerState>,
    Extension(principal): Authenticated,
    Path(id): Path<String>,
) -> Reply {
    state.control.kill(&principal, &id).await?;
    Ok(reply::json(&json!({})))
}

pub(crate) async fn stream(
    State(state): State<ListenerState>,
    Extension(principal): Authenticated,
    headers: HeaderMap,
    query: Result<Query<EventQuery>, QueryRejection>,
) -> Reply {
    let last = match headers.get("last-event-id") {
        Some(value) => {
            let number = value.to_str().ok().and_then(|text| text.parse().ok());
            Some(number.ok_or_else(|| ControlError::Invalid("Last-Event-ID is not an event's number".into()))?)
        }
        None => None,
    };
    let frame = |name, data: Value| sse::Event::default().event(name).data(reply::printable(data).to_string());
    let frames = state.control.watch(&principal, last, query?.allowed)?.map(move |update| match update {
        Ok(BoardUpdate::Event(event)) => {
            let seq = event.seq.to_string();
            frame("event", event_json(*event)).id(seq)
        }
        Ok(BoardUpdate::Requests) => frame("requests", json!({})),
        Err(error) => frame("end", json!({ "error": error.to_string() })),
    });
    // `ready` tells the client that the subscription is active. It can then fetch the current state without missing a
    // later change.
    let frames = tokio_stream::once(frame("ready", json!({}))).chain(frames).map(Ok::<_, Infallible>);
    Ok(Sse::new(frames).keep_alive(KeepAlive::new().interval(HEARTBEAT)).into_response())
}
