//! The webhook route. It ignores cookies, so a cross-site request gains nothing, and it is exempt from the `Origin`
//! check.

use std::sync::Arc;

use agsh_api::http::bearer_token;
use agsh_broker::WebhookAuth;
use axum::Extension;
use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse as _;
use serde_json::json;

use crate::connection::Remote;
use crate::http::reply::{self, HttpError, Reply};
use crate::http::state::ListenerState;

pub(crate) async fn call(
    State(state): State<ListenerState>,
    Extension(remote): Extension<Arc<Remote>>,
    Path((uid, name)): Path<(u32, String)>,
    headers: HeaderMap,
    body: Result<Bytes, BytesRejection>,
) -> Reply {
    let body = body.map_err(|rejection| HttpError(rejection.status(), rejection.body_text()))?;
    let signature =
        || headers.get("x-hub-signature-256")?.to_str().ok()?.strip_prefix("sha256=").map(WebhookAuth::Signature);
    let proof = bearer_token(&headers).map(WebhookAuth::Secret).or_else(signature).unwrap_or(WebhookAuth::None);
    remote.record_auth(state.control.call_webhook(&remote.peer, (uid, &name), &proof, &body).await)?;
    Ok((StatusCode::ACCEPTED, reply::json(&json!({}))).into_response())
}
