//! The steps that the agent loop reports to a chat, and the tool calls in them.

use agsh_base::text;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::model_allowlist::{is_allowed_in_call, is_allowed_in_message};

pub const MAX_CALLS: usize = 128;

/// What a server put in a message or a call besides its text, name and arguments, such as the model's reasoning.
/// Several refuse the next request unless they get it back.
pub type Extra = Map<String, Value>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: String,
    pub extra: Extra,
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

    /// As it came, unless it is malformed. Some servers refuse a conversation that holds such a call.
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

/// The assistant's message as it came, but for any field that the gateway would refuse the whole request over.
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

/// What the loop does, in order. It ends with an answer or a failure.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "step", rename_all = "snake_case")]
pub enum Step {
    Text {
        delta: String,
    },
    /// One of a reply's calls. All of them come before the first is made, for a chat's client to keep.
    Proposed {
        call: ToolCall,
    },
    /// The end of a reply, with what a chat's client must send back besides its text and calls.
    Replied {
        extra: Extra,
    },
    /// The model is asked again with less. Any text of the reply that had begun does not count.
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
    /// It waits for a line that says what was decided.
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
