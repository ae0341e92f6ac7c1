//! Reads the body of an HTTP request, and builds JSON-RPC errors that carry the request's id. rmcp's own errors for
//! oversized or malformed messages have no id.

use std::time::Duration;

use axum::Json;
use axum::response::{IntoResponse as _, Response};
use bytes::Bytes;
use http_body_util::BodyExt as _;
use hyper::StatusCode;
use hyper::body::Incoming;
use rmcp::ErrorData;
use rmcp::model::{RequestId, ServerJsonRpcMessage};

use crate::envelope::Envelope;
use crate::lines::MAX_MESSAGE_BYTES;

/// The longest that a client may pause in the middle of a body.
const BODY_IDLE_TIMEOUT: Duration = Duration::from_secs(20);

pub(crate) enum ReadError {
    /// The body is over the size limit. Holds the id to reply to, if the message is a request that has one.
    TooLarge(Option<RequestId>),
    /// The connection failed or timed out before the body was complete.
    Broken,
}

/// Reads the whole body. An oversized body is discarded but still read to its end, because its id may come last and
/// most clients do not read the response until they have sent everything.
pub(crate) async fn read(mut body: Incoming) -> Result<Bytes, ReadError> {
    let mut buffer = Vec::new();
    let mut oversized = None::<Envelope>;
    while let Some(frame) =
        tokio::time::timeout(BODY_IDLE_TIMEOUT, body.frame()).await.map_err(|_| ReadError::Broken)?
    {
        buffer.extend_from_slice(&frame.map_err(|_| ReadError::Broken)?.into_data().unwrap_or_default());
        if oversized.is_some() || buffer.len() > MAX_MESSAGE_BYTES {
            oversized.get_or_insert_default().push(&std::mem::take(&mut buffer));
        }
    }
    match oversized {
        None => Ok(buffer.into()),
        Some(envelope) if envelope.expects_response() => Err(ReadError::TooLarge(envelope.into_id())),
        Some(_) => Err(ReadError::TooLarge(None)),
    }
}

/// Builds a JSON-RPC error response. Within a session the status is 200 if the id is known, because such clients ignore
/// the body of an HTTP error, and some close the session.
pub(crate) fn error(status: StatusCode, error: ErrorData, id: Option<RequestId>, has_session: bool) -> Response {
    let status = if has_session && id.is_some() { StatusCode::OK } else { status };
    (status, Json(ServerJsonRpcMessage::error(error, id))).into_response()
}
