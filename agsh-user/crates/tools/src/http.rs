//! The transport to a remote server: Streamable HTTP, through the egress of the run that calls.

use std::collections::VecDeque;
use std::time::Duration;

use agsh_api::sse::Splitter;
use agsh_egress::{Body, RunEgress};
use agsh_policy::HttpRule;
use http_body_util::BodyExt as _;
use hyper::header::{ACCEPT, CONTENT_TYPE, HeaderValue};
use hyper::{HeaderMap, Response, StatusCode};
use serde_json::Value;

use crate::error::ToolError;
use crate::messages::Allowance;

const SESSION_HEADER: &str = "mcp-session-id";
/// How long a server gets to end its stream after the answer. Otherwise the log says that the reply was abandoned.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(200);

pub(crate) struct Http {
    rule: HttpRule,
    session_id: Option<HeaderValue>,
    /// The protocol's version, once it is agreed.
    pub version: Option<HeaderValue>,
    /// The reply to the current request.
    reply: Option<Reply>,
}

struct Reply {
    status: StatusCode,
    body: Body,
    /// `None` if the body is one JSON value.
    splitter: Option<Splitter>,
    events: VecDeque<String>,
}

impl Http {
    pub(crate) fn new(rule: HttpRule) -> Self {
        Self { rule, session_id: None, version: None, reply: None }
    }

    async fn post(&mut self, egress: &RunEgress, message: &Value) -> Result<Response<Body>, ToolError> {
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
        let header = |text: &Value| HeaderValue::from_str(text.as_str()?).ok();
        for (name, value) in [
            (SESSION_HEADER, self.session_id.clone()),
            ("mcp-protocol-version", self.version.clone()),
            ("mcp-method", header(&message["method"])),
            ("mcp-name", header(&message["params"]["name"])),
        ] {
            if let Some(value) = value {
                headers.insert(name, value);
            }
        }
        let response = egress.post_to_server(&self.rule, headers, message.to_string().into()).await?;
        if response.status() == StatusCode::NOT_FOUND && self.session_id.is_some() {
            return Err(ToolError::Expired);
        }
        self.session_id = self.session_id.take().or_else(|| response.headers().get(SESSION_HEADER).cloned());
        Ok(response)
    }

    pub(crate) async fn send(&mut self, egress: &RunEgress, message: &Value) -> Result<(), ToolError> {
        let (head, body) = self.post(egress, message).await?.into_parts();
        if message.get("method").is_none() || message.get("id").is_none() {
            drain(body).await;
            return Ok(());
        }
        let is_stream =
            head.headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
        self.reply = Some(Reply {
            status: head.status,
            body,
            splitter: is_stream.then(Splitter::default),
            events: VecDeque::new(),
        });
        Ok(())
    }

    pub(crate) async fn receive(&mut self, allowance: &mut Allowance) -> Result<Value, ToolError> {
        let unanswered = || ToolError::broken("its reply ended without an answer");
        let reply = self.reply.as_mut().ok_or_else(unanswered)?;
        let mut whole = Vec::new();
        loop {
            if let Some(event) = reply.events.pop_front() {
                return allowance.take_message(event.as_bytes());
            }
            let Some(frame) = reply.body.frame().await else { break };
            let bytes = frame.map_err(ToolError::broken)?.into_data().unwrap_or_default();
            allowance.take_bytes(bytes.len())?;
            match &mut reply.splitter {
                Some(splitter) => reply
                    .events
                    .extend(splitter.push(&bytes).map_err(ToolError::broken)?.into_iter().map(|event| event.data)),
                None => whole.extend_from_slice(&bytes),
            }
        }
        let status = reply.status;
        self.reply = None;
        let message = allowance.take_message(&whole)?;
        match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                Err(ToolError::broken(format_args!("it answered {status}; check its `secret`")))
            }
            _ if status.is_success() || message["error"]["code"].is_number() => Ok(message),
            _ => Err(ToolError::broken(format_args!(
                "it answered {status}; check its `url`, which must be for Streamable HTTP"
            ))),
        }
    }

    /// Closes the reply to the current request, which cancels that if it is not answered.
    pub(crate) async fn close_reply(&mut self) {
        if let Some(reply) = self.reply.take() {
            drain(reply.body).await;
        }
    }
}

async fn drain(mut body: Body) {
    let _ = tokio::time::timeout(DRAIN_TIMEOUT, async { while body.frame().await.is_some() {} }).await;
}
