//! The routes for runs' capability requests.

use agsh_api::proto::{ApproveRequest, ListRequestsRequest, RefuseRequest, RevokeRequest};
use axum::extract::rejection::JsonRejection;
use axum::extract::{Path, State};
use axum::{Extension, Json};
use serde::Deserialize;

use crate::http::api::Authenticated;
use crate::http::reply::{self, Reply};
use crate::http::state::ListenerState;

type Body<T> = Result<Json<T>, JsonRejection>;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Approval {
    seconds: u64,
    standing_seconds: u64,
    note: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Refusal {
    note: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Revocation {
    kill: bool,
    only_runs: Vec<String>,
}

pub(crate) async fn list(State(state): State<ListenerState>, Extension(principal): Authenticated) -> Reply {
    Ok(reply::json(&state.control.requests(&principal, ListRequestsRequest::default()).await?))
}

pub(crate) async fn approve(
    State(state): State<ListenerState>,
    Extension(principal): Authenticated,
    Path(id): Path<String>,
    body: Body<Approval>,
) -> Reply {
    let Approval { seconds, standing_seconds, note } = body?.0;
    Ok(reply::json(
        &state
            .control
            .approve(&principal, ApproveRequest { id, seconds, standing_seconds, note, command: Vec::new() })
            .await?,
    ))
}

pub(crate) async fn refuse(
    State(state): State<ListenerState>,
    Extension(principal): Authenticated,
    Path(id): Path<String>,
    body: Body<Refusal>,
) -> Reply {
    Ok(reply::json(&state.control.refuse(&principal, RefuseRequest { id, note: body?.0.note }).await?))
}

pub(crate) async fn revoke(
    State(state): State<ListenerState>,
    Extension(principal): Authenticated,
    Path(id): Path<String>,
    body: Body<Revocation>,
) -> Reply {
    let Revocation { kill, only_runs } = body?.0;
    Ok(reply::json(&state.control.revoke(&principal, RevokeRequest { id, kill, only_runs }).await?))
}
