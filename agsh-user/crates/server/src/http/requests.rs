//! The routes about what runs have asked for.

use agsh_api::proto::{ApproveRequest, ListRequestsRequest, RefuseRequest, RevokeRequest};
use axum::extract::rejection::JsonRejection;
use axum::extract::{Path, State};
use axum::{Extension, Json};
use serde::Deserialize;

use crate::http::api::Who;
use crate::http::reply::{self, Reply};
use crate::http::site::Site;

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
}

pub(crate) async fn list(State(site): State<Site>, Extension(person): Who) -> Reply {
    Ok(reply::json(&site.control.requests(&person, ListRequestsRequest::default()).await?))
}

pub(crate) async fn approve(
    State(site): State<Site>,
    Extension(person): Who,
    Path(id): Path<String>,
    body: Body<Approval>,
) -> Reply {
    let Approval { seconds, standing_seconds, note } = body?.0;
    Ok(reply::json(&site.control.approve(&person, ApproveRequest { id, seconds, standing_seconds, note }).await?))
}

pub(crate) async fn refuse(
    State(site): State<Site>,
    Extension(person): Who,
    Path(id): Path<String>,
    body: Body<Refusal>,
) -> Reply {
    Ok(reply::json(&site.control.refuse(&person, RefuseRequest { id, note: body?.0.note }).await?))
}

pub(crate) async fn revoke(
    State(site): State<Site>,
    Extension(person): Who,
    Path(id): Path<String>,
    body: Body<Revocation>,
) -> Reply {
    Ok(reply::json(&site.control.revoke(&person, RevokeRequest { id, kill: body?.kill }).await?))
}
