//! The errors that the model gateway returns, as JSON.

use bytes::Bytes;
use http_body_util::{BodyExt as _, Full};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};
use serde_json::{Value, json};

use crate::model::route::Protocol;
use crate::request::{Body, Fault};

/// An error of the model gateway. It is sent in the format of the client's protocol.
pub(crate) struct Problem {
    pub status: StatusCode,
    pub code: &'static str,
    pub message: String,
}

impl Problem {
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self { status: StatusCode::BAD_REQUEST, code: "invalid_request", message: message.into() }
    }

    pub(crate) fn to_json(&self, protocol: Protocol) -> Value {
        let prefix = if self.message.starts_with("agsh ") { "" } else { "agsh: " };
        let message = format!("{prefix}{}", self.message);
        match protocol {
            Protocol::OpenAi => json!({ "error": { "message": message, "type": "agsh", "code": self.code } }),
            Protocol::Anthropic => json!({ "type": "error", "error": { "message": message, "type": self.code } }),
            Protocol::Gemini => {
                json!({ "error": { "message": message, "status": self.code, "code": self.status.as_u16() } })
            }
        }
    }

    /// Returns the event that ends a stream with this error.
    pub(crate) fn to_event(&self, protocol: Protocol) -> String {
        let json = self.to_json(protocol);
        match protocol {
            Protocol::OpenAi => format!("data: {json}\n\n"),
            Protocol::Anthropic => format!("event: error\ndata: {json}\n\n"),
            // Google's servers send an error without the framing of an event, and its clients look for it only there.
            Protocol::Gemini => format!("{json}\n"),
        }
    }
}

impl From<Fault> for Problem {
    fn from(fault: Fault) -> Self {
        let code = if matches!(fault, Fault::Denied(_)) { "denied" } else { "model_unavailable" };
        Self { status: fault.status(), code, message: fault.message().into() }
    }
}

pub(crate) fn json_reply(status: StatusCode, body: impl Into<Bytes>) -> Response<Body> {
    let mut response = Response::new(Full::new(body.into()).map_err(Into::into).boxed());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
