//! Assembles the model's reply from a stream of chunks or from one complete response. The parsing is lenient, because
//! servers differ in how they stream.

use agsh_api::chat_step::{Extra, MAX_CALLS, ToolCall};
use agsh_base::text;
use serde_json::Value;

use crate::agent::failure::{ANSWER_CUT, CONTEXT_FULL, Failure, MODEL_ERROR, UNAVAILABLE, WITHHELD};
use crate::agent::finish_reason::{self, FinishReason};

/// The fields whose values arrive in pieces that must be concatenated. Any other field arrives whole.
const STREAMED: [&str; 7] =
    ["reasoning", "reasoning_content", "reasoning_text", "refusal", "summary", "text", "thinking"];
/// The loop sets no limit on output, and no server's default is this low. A reply that is cut off after fewer tokens,
/// following a longer prompt, has therefore reached the end of the context.
const FEW_TOKENS: u64 = 1000;

#[derive(Default)]
pub(crate) struct Reply {
    pub text: String,
    pub calls: Vec<ToolCall>,
    /// The message's other fields, which are sent back to the model. If `content` is among them, it is null or holds
    /// the parts that are not text.
    pub extra: Extra,
    pub finish_reason: FinishReason,
    pub usage: Usage,
}

/// Token counts. A count that the server did not report is zero.
#[derive(Default)]
pub(crate) struct Usage {
    pub prompt: u64,
    pub completion: u64,
    pub total: u64,
}

#[derive(Default)]
pub(crate) struct Reader {
    reply: Reply,
    /// The `index` that the server gave to each call in `reply.calls`.
    indexes: Vec<Option<u64>>,
    has_content: bool,
}

impl Reply {
    /// Fails unless the reply is a complete answer or contains tool calls.
    pub(crate) fn check(&self) -> Result<(), Failure> {
        if let Some(refusal) = self.extra.get("refusal").and_then(Value::as_str).filter(|words| !words.is_empty()) {
            return Err(Failure::new(WITHHELD, format!("the model refused: {}", text::clip(refusal))));
        }
        match &self.finish_reason {
            FinishReason::Bad(code, reason) => {
                let what = match *code {
                    CONTEXT_FULL => "the model's context is full",
                    WITHHELD => "the model's server withheld the answer",
                    UNAVAILABLE => "the model's server broke off its answer",
                    _ => "the model's reply ended in a way that agsh does not know to be good",
                };
                Err(Failure::new(code, format!("{what} (finish_reason {})", text::clip(reason))))
            }
            FinishReason::Length if self.usage.completion < FEW_TOKENS && self.usage.prompt > FEW_TOKENS => {
                Err(Failure::new(CONTEXT_FULL, "the model's context filled up while it answered"))
            }
            _ if !self.calls.is_empty() => Ok(()),
            FinishReason::Stopped => Ok(()),
            FinishReason::Length => Err(Failure::new(ANSWER_CUT, "the model ran out of room before it had answered")),
            FinishReason::Calling => {
                Err(Failure::new(MODEL_ERROR, "the model stopped in order to call a tool, but made no call"))
            }
            FinishReason::Unstated => Err(Failure::new(
                UNAVAILABLE,
                "the model's server ended its answer with no finish_reason, so it may not be whole",
            )),
        }
    }
}

impl Reader {
    /// Adds one chunk of a stream, or a complete response.
    pub(crate) fn add_chunk(&mut self, chunk: &Value, on_text: &mut impl FnMut(String)) -> Result<(), Failure> {
        let choice = &chunk["choices"][0];
        if let Some(error) = [&chunk["error"], &choice["error"]].into_iter().find(|error| !error.is_null()) {
            return Err(finish_reason::server_error(None, error));
        }
        let Usage { prompt, completion, total } = &mut self.reply.usage;
        for (name, count) in [("prompt_tokens", prompt), ("completion_tokens", completion), ("total_tokens", total)] {
            *count = chunk["usage"][name].as_u64().unwrap_or(*count);
        }
        self.reply.finish_reason.update(&choice["finish_reason"]);
        let message = choice.get("delta").filter(|delta| delta.is_object()).unwrap_or(&choice["message"]);
        for (name, value) in message.as_object().into_iter().flatten() {
            match name.as_str() {
                "role" => {}
                "content" => self.add_content(value, on_text),
                "tool_calls" => {
                    for piece in value.as_array().into_iter().flatten() {
                        self.add_call(piece)?;
                    }
                }
                _ => add(&mut self.reply.extra, name, value),
            }
        }
        Ok(())
    }

    pub(crate) fn finish(mut self) -> Reply {
        if !self.has_content {
            self.reply.extra.insert("content".into(), Value::Null);
        }
        self.reply
    }

    fn add_content(&mut self, content: &Value, on_text: &mut impl FnMut(String)) {
        self.has_content |= !content.is_null();
        let (texts, others): (Vec<_>, Vec<_>) =
            content.as_array().into_iter().flatten().partition(|part| part["type"] == "text");
        if !others.is_empty() {
            add(&mut self.reply.extra, "content", &others.into_iter().cloned().collect());
        }
        for delta in texts.into_iter().map(|part| &part["text"]).chain([content]).filter_map(Value::as_str) {
            if !delta.is_empty() {
                self.reply.text += delta;
                on_text(delta.into());
            }
        }
    }

    fn add_call(&mut self, piece: &Value) -> Result<(), Failure> {
        let index = piece["index"].as_u64();
        let function = &piece["function"];
        let id = piece["id"].as_str().unwrap_or_default();
        let name = function["name"].as_str().unwrap_or_default();
        let calls = &mut self.reply.calls;
        // Decide whether this piece continues an earlier call. The index is not enough: some servers give every call
        // index 0, and some give no index.
        let is_continued = |&at: &usize| {
            if id.is_empty() {
                index.is_some() || name.is_empty()
            } else {
                calls[at].id == id || calls[at].id.is_empty()
            }
        };
        let at = self.indexes.iter().rposition(|known| *known == index).filter(is_continued).unwrap_or(calls.len());
        if at == MAX_CALLS {
            return Err(Failure::new(MODEL_ERROR, format!("the model made over {MAX_CALLS} calls in one turn")));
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
        for (name, value) in piece.as_object().into_iter().flatten() {
            if !["function", "id", "index", "type"].contains(&name.as_str()) {
                add(&mut calls[at].extra, name, value);
            }
        }
        Ok(())
    }
}

/// Merges a streamed piece of the field `name` into the value received so far.
fn add(fields: &mut Extra, name: &str, piece: &Value) {
    match (fields.get_mut(name), piece) {
        (_, Value::Null) => {}
        (Some(Value::String(text)), Value::String(more)) if STREAMED.contains(&name) || more.is_empty() => {
            *text += more;
        }
        (Some(Value::Object(inner)), Value::Object(more)) => {
            for (name, piece) in more {
                add(inner, name, piece);
            }
        }
        (Some(Value::Array(blocks)), Value::Array(more)) => {
            for block in more {
                add_block(blocks, block);
            }
        }
        _ => {
            fields.insert(name.into(), piece.clone());
        }
    }
}

/// Merges a streamed piece into the last block of reasoning, or starts a new block. The pieces of one block have the
/// same `type` and `index`, and a signature ends the block.
fn add_block(blocks: &mut Vec<Value>, piece: &Value) {
    let is_continued = |last: &&mut Value| {
        ["type", "index"].iter().all(|name| last[name] == piece[name])
            && STREAMED.iter().any(|name| !last[name].is_null())
            && last["signature"].as_str().is_none_or(str::is_empty)
    };
    match (blocks.last_mut().filter(is_continued), piece) {
        (Some(Value::Object(last)), Value::Object(more)) => {
            for (name, piece) in more {
                add(last, name, piece);
            }
        }
        _ => blocks.push(piece.clone()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use agsh_api::chat_step::assistant_message;
    use serde_json::json;

    fn reassemble(deltas: &[Value]) -> Value {
        let mut reader = Reader::default();
        for delta in deltas {
            assert!(reader.add_chunk(&json!({ "choices": [{ "delta": delta }] }), &mut drop).is_ok());
        }
        let Reply { text, calls, extra, .. } = reader.finish();
        assistant_message(&text, &calls, &extra)
    }

    #[test]
    fn a_streamed_message_is_reassembled_into_its_unstreamed_form() {
        let call =
            json!({ "id": "x", "type": "function", "function": { "name": "a", "arguments": "{\"b\": 1, \"a\": 2}" } });
        let signature = json!({ "google": { "thought_signature": "c2ln" } });
        let mut signed = call.clone();
        signed["extra_content"] = signature.clone();
        let detail = |text: &str| json!({ "type": "reasoning.text", "index": 0, "format": "f", "text": text });
        let sealed = |data: &str| json!({ "type": "reasoning.encrypted", "index": 0, "data": data });
        let block =
            |text: &str, signature: &str| json!({ "type": "thinking", "thinking": text, "signature": signature });
        let thought = |text: &str| json!({ "type": "thinking", "thinking": [{ "type": "text", "text": text }] });
        for (deltas, mut whole) in [
            (
                vec![
                    json!({ "content": null, "reasoning_content": "" }),
                    json!({ "reasoning_content": "so " }),
                    json!({ "reasoning_content": "so " }),
                    json!({ "reasoning_content": null, "tool_calls": [call] }),
                ],
                json!({ "content": null, "reasoning_content": "so so ", "tool_calls": [call] }),
            ),
            (
                vec![json!({ "content": "a", "reasoning_content": "" })],
                json!({ "content": "a", "reasoning_content": "" }),
            ),
            (
                vec![
                    json!({ "content": "", "tool_calls": [call] }),
                    json!({ "tool_calls": [{ "extra_content": signature }] }),
                ],
                json!({ "content": "", "tool_calls": [signed] }),
            ),
            (
                vec![json!({ "content": "a", "extra_content": signature }), json!({ "extra_content": signature })],
                json!({ "content": "a", "extra_content": signature }),
            ),
            (
                [detail("a"), detail("b"), sealed("c"), sealed("d")]
                    .map(|it| json!({ "reasoning_details": [it] }))
                    .into(),
                json!({ "content": "", "reasoning_details": [detail("ab"), sealed("c"), sealed("d")] }),
            ),
            (
                [block("a", ""), block("b", ""), block("", "s"), block("c", "t")]
                    .map(|it| json!({ "thinking_blocks": [it] }))
                    .into(),
                json!({ "content": "", "thinking_blocks": [block("ab", "s"), block("c", "t")] }),
            ),
            (
                vec![
                    json!({ "content": [thought("a")] }),
                    json!({ "content": [thought("b")] }),
                    json!({ "content": "c" }),
                ],
                json!({ "content": [thought("ab"), { "type": "text", "text": "c" }] }),
            ),
        ] {
            whole["role"] = "assistant".into();
            assert_eq!(reassemble(&deltas), whole);
            assert_eq!(reassemble(std::slice::from_ref(&whole)), whole);
        }
    }

    #[test]
    fn a_field_that_the_gateway_would_refuse_is_not_sent_back() {
        let delta = json!({ "content": "a", "audio": { "id": "stored" }, "reasoning": "b" });
        assert_eq!(reassemble(&[delta]), json!({ "role": "assistant", "content": "a", "reasoning": "b" }));
    }

    #[test]
    fn two_calls_are_put_together_however_a_server_streams_them() {
        let piece = |index: Option<u64>, id: &str, name: &str, arguments: Value| {
            let function = json!({ "name": name, "arguments": arguments });
            json!({ "index": index, "id": id, "function": function })
        };
        let start = || json!("{\"n\":");
        let end = || json!("1}");
        let whole = || json!({ "n": 1 });
        let first = Some(0);
        let second = Some(1);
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
            assert!(pieces.iter().all(|piece| reader.add_call(piece).is_ok()));
            let calls: Vec<_> =
                reader.reply.calls.iter().map(|call| (call.name.as_str(), call.arguments.as_str())).collect();
            assert_eq!(calls, [("a", r#"{"n":1}"#), ("b", r#"{"n":1}"#)], "{pieces:?}");
        }
    }
}
