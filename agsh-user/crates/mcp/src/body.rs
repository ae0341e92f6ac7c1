//! Reads the message in an HTTP request, and answers one that cannot be taken under its id, which rmcp does not.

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

/// How long a client may send nothing of a body that it has begun.
const BODY_IDLE_TIMEOUT: Duration = Duration::from_secs(20);

pub(crate) enum ReadError {
    TooLarge(Option<RequestId>),
    Broken,
}

/// A body that is too large is still read to its end. Its id may come last, and most clients read no reply until
/// they have sent it all.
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

/// Clients that have a session read no JSON-RPC error from a failed response, and some end the session over one.
pub(crate) fn error(status: StatusCode, error: ErrorData, id: Option<RequestId>, has_session: bool) -> Response {
    let status = if has_session && id.is_some() { StatusCode::OK } else { status };
    (status, Json(ServerJsonRpcMessage::error(error, id))).into_response()
}
