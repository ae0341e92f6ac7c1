//! The routes about what runs have asked for.

use axum::extract::rejection::JsonRejection;
use axum::extract::{Path, State};
use axum::{Extension, Json};
use serde::Deserialize;

use super::Site;
use super::api::Who;
use super::reply::{self, Reply};
use crate::proto::{ApproveRequest, ListRequestsRequest, RefuseRequest, RevokeRequest};

type Body<T> = Result<Json<T>, JsonRejection>;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Approval {
    seconds: u64,
    standing_seconds: u64,
    note: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Refusal {
    note: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Revocation {
    kill: bool,
}

pub async fn list(State(site): State<Site>, Extension(person): Who) -> Reply {
    Ok(reply::json(&site.control.requests(&person, ListRequestsRequest::default()).await?))
}

pub async fn approve(
    State(site): State<Site>,
    Extension(person): Who,
    Path(id): Path<String>,
    body: Body<Approval>,
) -> Reply {
    let Approval { seconds, standing_seconds, note } = body?.0;
    Ok(reply::json(&site.control.approve(&person, ApproveRequest { id, seconds, standing_seconds, note }).await?))
}

pub async fn refuse(
    State(site): State<Site>,
    Extension(person): Who,
    Path(id): Path<String>,
    body: Body<Refusal>,
) -> Reply {
    Ok(reply::json(&site.control.refuse(&person, RefuseRequest { id, note: body?.0.note }).await?))
}

pub async fn revoke(
    State(site): State<Site>,
    Extension(person): Who,
    Path(id): Path<String>,
    body: Body<Revocation>,
) -> Reply {
    Ok(reply::json(&site.control.revoke(&person, RevokeRequest { id, kill: body?.kill }).await?))
}
