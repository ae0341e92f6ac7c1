//! The agent loop's HTTP client for the run's model gateway.

use agsh_api::sse;
use agsh_base::text;
use agsh_policy::NO_MODEL;
use bytes::Bytes;
use http_body_util::{BodyExt as _, Full, Limited};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use hyper::{Request, Uri};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpStream;

use crate::agent::failure::{Failure, MODEL_ERROR, UNAVAILABLE};
use crate::agent::finish_reason::server_error;
use crate::agent::reply::{Reader, Reply};

/// The size of one reply on the wire. A streamed reply takes a few hundred bytes for each token.
const MAX_REPLY_BYTES: usize = 64 << 20;

pub(crate) struct Model {
    url: Uri,
    key: String,
    name: String,
}

fn unavailable(cause: impl std::fmt::Display) -> Failure {
    Failure::new(UNAVAILABLE, format!("cannot hear from the model gateway: {cause}"))
}

impl Model {
    pub(crate) fn from_env() -> Result<Self, Failure> {
        let variable = |name| std::env::var(name).map_err(|_| Failure::new("no_model", NO_MODEL));
        let url = format!("{}/chat/completions", variable("OPENAI_BASE_URL")?.trim_end_matches('/'));
        Ok(Self {
            url: url.parse().map_err(unavailable)?,
            key: variable("OPENAI_API_KEY")?,
            name: variable("OPENAI_MODEL")?,
        })
    }

    /// Requests one chat completion, and calls `on_text` with each piece of text as it arrives.
    pub(crate) async fn complete(
        &self,
        messages: &[Value],
        tools: &[Value],
        mut on_text: impl FnMut(String),
    ) -> Result<Reply, Failure> {
        let mut payload = json!({
            "model": self.name,
            "messages": messages,
            "stream": true,
            "stream_options": { "include_usage": true },
        });
        if !tools.is_empty() {
            payload["tools"] = tools.into();
        }
        let authority = self.url.authority().map(ToString::to_string).unwrap_or_default();
        let request = Request::post(self.url.path())
            .header(HOST, &authority)
            .header(AUTHORIZATION, format!("Bearer {}", self.key))
            .header(CONTENT_TYPE, "application/json")
            .body(Full::new(Bytes::from(payload.to_string())));
        let stream = TcpStream::connect(&authority).await.map_err(unavailable)?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(unavailable)?;
        tokio::spawn(connection);
        let (head, body) = sender.send_request(request.map_err(unavailable)?).await.map_err(unavailable)?.into_parts();

        let mut body = Limited::new(body, MAX_REPLY_BYTES);
        let mut reader = Reader::default();
        let is_stream =
            head.headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
        if !is_stream || !head.status.is_success() {
            let bytes = body.collect().await.map_err(unavailable)?.to_bytes();
            let whole: Value = serde_json::from_slice(&bytes).unwrap_or_default();
            if !head.status.is_success() || !whole["choices"][0].is_object() {
                let raw = || format!("{}: {}", head.status, text::from_bytes(&bytes)).into();
                return Err(server_error(Some(head.status), &whole.get("error").cloned().unwrap_or_else(raw)));
            }
            reader.add_chunk(&whole, &mut on_text)?;
            return Ok(reader.finish());
        }
        let mut splitter = sse::Splitter::default();
        while let Some(frame) = body.frame().await {
            let data = frame.map_err(unavailable)?.into_data().unwrap_or_default();
            for event in splitter.push(&data).map_err(unavailable)? {
                if event.data.trim().is_empty() || event.data == "[DONE]" {
                    continue;
                }
                let chunk = serde_json::from_str(&event.data).map_err(|error| {
                    Failure::new(MODEL_ERROR, format!("a part of the model's answer is not JSON ({error})"))
                })?;
                reader.add_chunk(&chunk, &mut on_text)?;
            }
        }
        Ok(reader.finish())
    }
}
