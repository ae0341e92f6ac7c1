//! Builds JSON responses and error responses.

use agsh_base::text;
use agsh_broker::ControlError;
use axum::Json;
use axum::extract::rejection::{JsonRejection, QueryRejection};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::{Value, json};

pub(crate) type Reply = Result<Response, HttpError>;

pub(crate) struct HttpError(pub StatusCode, pub String);

/// Replaces control characters and bidi marks in every string of `value` with visible escapes, as the command line
/// does. Doing it on the server means that no part of the board can forget to.
pub(crate) fn printable(value: Value) -> Value {
    match value {
        Value::String(string) => text::printable(&string).into(),
        Value::Array(items) => items.into_iter().map(printable).collect(),
        Value::Object(fields) => {
            fields.into_iter().map(|(key, value)| (text::printable(&key), printable(value))).collect()
        }
        other => other,
    }
}

pub(crate) fn json(value: &impl Serialize) -> Response {
    Json(printable(json!(value))).into_response()
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        let Self(status, message) = self;
        let challenge =
            if status == StatusCode::UNAUTHORIZED { Some([(header::WWW_AUTHENTICATE, "Bearer")]) } else { None };
        (status, challenge, json(&json!({ "error": message }))).into_response()
    }
}

impl From<ControlError> for HttpError {
    fn from(error: ControlError) -> Self {
        let status = match error {
            ControlError::Unauthenticated(_) => StatusCode::UNAUTHORIZED,
            ControlError::Denied(_) => StatusCode::FORBIDDEN,
            ControlError::NotFound(_) => StatusCode::NOT_FOUND,
            ControlError::Invalid(_) => StatusCode::BAD_REQUEST,
            ControlError::Conflict(_) => StatusCode::CONFLICT,
            ControlError::Exhausted(_) => StatusCode::TOO_MANY_REQUESTS,
            ControlError::Damaged(_) => StatusCode::INTERNAL_SERVER_ERROR,
            ControlError::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self(status, error.to_string())
    }
}

impl From<JsonRejection> for HttpError {
    fn from(rejection: JsonRejection) -> Self {
        Self(rejection.status(), rejection.body_text())
    }
}

impl From<QueryRejection> for HttpError {
    fn from(rejection: QueryRejection) -> Self {
        Self(rejection.status(), rejection.body_text())
    }
}
