//! The steps that the agent loop reports to a chat, and the tool calls in them.

use agsh_base::text;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::model_allowlist::openai::{is_allowed_in_call, is_allowed_in_message};

/// The most tool calls in one reply of the model.
pub const MAX_CALLS: usize = 128;

/// The fields of a message or tool call other than its text, name and arguments, such as the model's reasoning. Some
/// servers refuse the next request unless these are sent back.
pub type Extra = Map<String, Value>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: String,
    pub extra: Extra,
}

impl ToolCall {
    /// Parses the call's arguments. The error is worded to be sent to the model.
    pub fn parse(&self) -> Result<Map<String, Value>, String> {
        match self.arguments.trim() {
            _ if self.name.is_empty() => Err("The call names no tool. Call again, with the name of one.".into()),
            "" | "null" => Ok(Map::new()),
            arguments => serde_json::from_str(arguments).map_err(|error| {
                format!("Nothing was called, because the arguments are not a JSON object ({error}). Call again. They were: {}", text::clip(arguments))
            }),
        }
    }

    /// Returns the call for the conversation's history. A missing name or malformed arguments are replaced, because
    /// some servers refuse a conversation that contains them.
    fn for_history(&self) -> Value {
        let name = if self.name.is_empty() { "unnamed" } else { &self.name };
        let is_an_object = serde_json::from_str::<Map<String, Value>>(&self.arguments).is_ok();
        let arguments = if is_an_object { &self.arguments } else { "{}" };
        let mut call =
            json!({ "id": self.id, "type": "function", "function": { "name": name, "arguments": arguments } });
        for (name, value) in &self.extra {
            if call.get(name).is_none() && is_allowed_in_call(name, value) {
                call[name] = value.clone();
            }
        }
        call
    }
}

/// Rebuilds the assistant's message for the history, without any field that would make the gateway refuse the request.
pub fn assistant_message(text: &str, calls: &[ToolCall], extra: &Extra) -> Value {
    let content = match extra.get("content").filter(|content| is_allowed_in_message("content", content)) {
        Some(Value::Null) if text.is_empty() && !calls.is_empty() => Value::Null,
        Some(Value::Array(parts)) if text.is_empty() => parts.clone().into(),
        Some(Value::Array(parts)) => parts.iter().cloned().chain([json!({ "type": "text", "text": text })]).collect(),
        _ => text.into(),
    };
    let mut message = json!({ "role": "assistant", "content": content });
    for (name, value) in extra {
        if message.get(name).is_none() && name != "tool_calls" && is_allowed_in_message(name, value) {
            message[name] = value.clone();
        }
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.iter().map(ToolCall::for_history).collect();
    }
    message
}

/// One step of the agent loop. Steps are reported in order, and the last is `Answer` or `Failed`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "step", rename_all = "snake_case")]
pub enum Step {
    Text {
        delta: String,
    },
    /// A tool call in the model's reply. All of a reply's calls are reported before the first is made, so that the
    /// chat's client can store them.
    Proposed {
        call: ToolCall,
    },
    /// The end of a reply, with the extra fields that the chat's client must send back along with the text and calls.
    Replied {
        extra: Extra,
    },
    /// The request is retried with a shorter conversation. Any text already reported for this reply must be discarded.
    Shortened {
        message: String,
    },
    Call {
        call_id: String,
        name: String,
        arguments: String,
    },
    Result {
        call_id: String,
        content: String,
        is_error: bool,
    },
    /// The loop has made a capability request, and waits for a line of input with the decision.
    Asked {
        request_id: String,
        call_id: String,
    },
    Answer {
        text: String,
        tokens: u64,
    },
    Failed {
        code: String,
        message: String,
    },
}
