//! The loop's client for the run's model gateway. Servers differ in how they stream a call, so it is lenient.

use bytes::Bytes;
use http_body_util::{BodyExt as _, Full, Limited};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use hyper::{Request, Uri};
use hyper_util::rt::TokioIo;
use serde_json::{Map, Value, json};
use tokio::net::TcpStream;

use super::{NO_MODEL, Stop};
use crate::formats::sse;
use crate::text;

/// Of one reply as it is sent, which for a stream is some hundred bytes a token.
const MAX_REPLY_BYTES: usize = 64 << 20;
pub const MAX_CALLS: usize = 128;
const UNAVAILABLE: &str = "model_unavailable";

pub struct Model {
    url: Uri,
    key: String,
    name: String,
}

#[derive(Debug, Default, PartialEq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: String,
}

#[derive(Default)]
pub struct Reply {
    pub text: String,
    pub calls: Vec<ToolCall>,
    pub used: u64,
    pub was_cut: bool,
}

impl ToolCall {
    /// The error is for the model.
    pub fn parse(&self) -> Result<Map<String, Value>, String> {
        match self.arguments.trim() {
            _ if self.name.is_empty() => Err("The call names no tool. Call again, with the name of one.".into()),
            "" | "null" => Ok(Map::new()),
            arguments => serde_json::from_str(arguments).map_err(|error| {
                format!("Nothing was called, because the arguments are not a JSON object ({error}). Call again. They were: {}", text::clip(arguments))
            }),
        }
    }

    /// Some servers refuse a conversation that holds a malformed call.
    pub fn for_history(&self) -> Value {
        let name = if self.name.is_empty() { "unnamed" } else { &self.name };
        let arguments = Value::Object(self.parse().unwrap_or_default()).to_string();
        json!({ "id": self.id, "type": "function", "function": { "name": name, "arguments": arguments } })
    }
}

fn unavailable(cause: impl std::fmt::Display) -> Stop {
    Stop::new(UNAVAILABLE, format!("cannot hear from the model gateway: {cause}"))
}

fn complaint(error: &Value) -> Stop {
    let message = error["message"].as_str().or(error.as_str()).map_or_else(|| error.to_string(), Into::into);
    if error["type"] == "agsh" {
        return Stop::new(error["code"].as_str().unwrap_or(UNAVAILABLE), message);
    }
    Stop::new("model_error", format!("the model's server says: {}", text::clip(&message)))
}

impl Model {
    pub fn from_env() -> Result<Self, Stop> {
        let variable = |name| std::env::var(name).map_err(|_| Stop::new("no_model", NO_MODEL));
        let url = format!("{}/chat/completions", variable("OPENAI_BASE_URL")?.trim_end_matches('/'));
        Ok(Self {
            url: url.parse().map_err(unavailable)?,
            key: variable("OPENAI_API_KEY")?,
            name: variable("OPENAI_MODEL")?,
        })
    }

    pub async fn ask(&self, messages: &[Value], tools: &[Value], mut say: impl FnMut(String)) -> Result<Reply, Stop> {
        let mut order = json!({ "model": self.name, "messages": messages, "stream": true, "stream_options": { "include_usage": true } });
        if !tools.is_empty() {
            order["tools"] = tools.into();
        }
        let place = self.url.authority().map(ToString::to_string).unwrap_or_default();
        let request = Request::post(self.url.path())
            .header(HOST, &place)
            .header(AUTHORIZATION, format!("Bearer {}", self.key))
            .header(CONTENT_TYPE, "application/json")
            .body(Full::new(Bytes::from(order.to_string())));
        let stream = TcpStream::connect(&place).await.map_err(unavailable)?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(unavailable)?;
        tokio::spawn(connection);
        let (head, body) = sender.send_request(request.map_err(unavailable)?).await.map_err(unavailable)?.into_parts();

        let (mut body, mut reader) = (Limited::new(body, MAX_REPLY_BYTES), Reader::default());
        let is_stream =
            head.headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
        if !is_stream || !head.status.is_success() {
            let bytes = body.collect().await.map_err(unavailable)?.to_bytes();
            let whole: Value = serde_json::from_slice(&bytes).unwrap_or_default();
            if !head.status.is_success() || !whole["choices"][0].is_object() {
                let raw = || format!("{}: {}", head.status, text::from_bytes(&bytes)).into();
                return Err(complaint(&whole.get("error").cloned().unwrap_or_else(raw)));
            }
            reader.take(&whole, &mut say)?;
            return Ok(reader.reply);
        }
        let mut splitter = sse::Splitter::default();
        while let Some(frame) = body.frame().await {
            for event in
                splitter.push(&frame.map_err(unavailable)?.into_data().unwrap_or_default()).map_err(unavailable)?
            {
                reader.take(&serde_json::from_str(&event.data).unwrap_or_default(), &mut say)?;
            }
        }
        Ok(reader.reply)
    }
}

#[derive(Default)]
struct Reader {
    reply: Reply,
    /// What the server numbers each call.
    indexes: Vec<Option<u64>>,
}

impl Reader {
    /// Takes a chunk of a stream, or a whole answer.
    fn take(&mut self, chunk: &Value, say: &mut impl FnMut(String)) -> Result<(), Stop> {
        if !chunk["error"].is_null() {
            return Err(complaint(&chunk["error"]));
        }
        let choice = &chunk["choices"][0];
        let message = choice.get("delta").unwrap_or(&choice["message"]);
        self.reply.used = chunk["usage"]["total_tokens"].as_u64().unwrap_or(self.reply.used);
        self.reply.was_cut |= choice["finish_reason"] == "length";
        if let Some(delta) = message["content"].as_str().filter(|delta| !delta.is_empty()) {
            self.reply.text += delta;
            say(delta.into());
        }
        message["tool_calls"].as_array().into_iter().flatten().try_for_each(|piece| self.take_call(piece))
    }

    fn take_call(&mut self, piece: &Value) -> Result<(), Stop> {
        let (index, function) = (piece["index"].as_u64(), &piece["function"]);
        let [id, name] = [&piece["id"], &function["name"]].map(|text| text.as_str().unwrap_or_default());
        let calls = &mut self.reply.calls;
        // Some servers number every call 0, and some number none.
        let goes_on = |&at: &usize| {
            if id.is_empty() {
                index.is_some() || name.is_empty()
            } else {
                calls[at].id == id || calls[at].id.is_empty()
            }
        };
        let at = self.indexes.iter().rposition(|known| *known == index).filter(goes_on).unwrap_or(calls.len());
        if at == MAX_CALLS {
            return Err(Stop::new("model_error", format!("the model made over {MAX_CALLS} calls in one turn")));
        }
        if at == calls.len() {
            calls.push(ToolCall::default());
            self.indexes.push(index);
        }
        if !id.is_empty() {
            calls[at].id = id.into();
        }
        if calls[at].name != name {
            calls[at].name += name;
        }
        match &function["arguments"] {
            Value::Null => {}
            Value::String(more) => calls[at].arguments += more,
            parsed => calls[at].arguments = parsed.to_string(),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_calls_are_put_together_however_a_server_streams_them() {
        let piece = |index: Option<u64>, id: &str, name: &str, arguments: Value| json!({ "index": index, "id": id, "function": { "name": name, "arguments": arguments } });
        let (start, end, whole) = (|| json!("{\"n\":"), || json!("1}"), || json!({ "n": 1 }));
        let (first, second) = (Some(0), Some(1));
        for pieces in [
            vec![
                piece(first, "x", "a", start()),
                piece(second, "y", "b", start()),
                piece(first, "", "", end()),
                piece(second, "", "", end()),
            ],
            vec![piece(first, "x", "a", start()), piece(first, "x", "a", end()), piece(first, "y", "b", whole())],
            vec![piece(None, "x", "a", start()), piece(None, "", "", end()), piece(None, "y", "b", whole())],
            vec![piece(None, "", "a", whole()), piece(None, "", "b", whole())],
        ] {
            let mut reader = Reader::default();
            assert!(pieces.iter().all(|piece| reader.take_call(piece).is_ok()));
            let calls: Vec<_> =
                reader.reply.calls.iter().map(|call| (call.name.as_str(), call.arguments.as_str())).collect();
            assert_eq!(calls, [("a", r#"{"n":1}"#), ("b", r#"{"n":1}"#)], "{pieces:?}");
        }
    }
}
