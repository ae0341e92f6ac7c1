//! Reads from a model's answer what the meter needs: the tokens used, and where a stream ends.

use serde::Deserialize;
use serde_json::Value;

use crate::model::route::Protocol;

/// The counts that a server has reported so far. The names are those of all three protocols.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
#[expect(clippy::struct_field_names, reason = "the servers' names")]
pub(crate) struct Usage {
    #[serde(alias = "promptTokenCount")]
    prompt_tokens: Option<u64>,
    input_tokens: Option<u64>,
    /// Anthropic leaves these two out of `input_tokens`.
    cache_creation_input_tokens: Option<u64>,
    cache_read_input_tokens: Option<u64>,
    #[serde(alias = "candidatesTokenCount")]
    completion_tokens: Option<u64>,
    output_tokens: Option<u64>,
    #[serde(alias = "totalTokenCount")]
    total_tokens: Option<u64>,
}

impl Usage {
    /// Returns the usage in an answer that is not streamed.
    pub(crate) fn of_answer(answer: &[u8]) -> Self {
        #[derive(Deserialize)]
        struct Answer {
            #[serde(alias = "usageMetadata")]
            usage: Usage,
        }
        serde_json::from_slice(answer).map(|answer: Answer| answer.usage).unwrap_or_default()
    }

    /// Adds a later report, which may repeat only some of the counts.
    pub(crate) fn update(&mut self, later: Self) {
        *self = Self {
            prompt_tokens: later.prompt_tokens.or(self.prompt_tokens),
            input_tokens: later.input_tokens.max(self.input_tokens),
            cache_creation_input_tokens: later.cache_creation_input_tokens.max(self.cache_creation_input_tokens),
            cache_read_input_tokens: later.cache_read_input_tokens.max(self.cache_read_input_tokens),
            ..later
        };
    }

    pub(crate) fn input(&self) -> u64 {
        let parts = [self.input_tokens, self.cache_creation_input_tokens, self.cache_read_input_tokens];
        self.prompt_tokens.unwrap_or_else(|| parts.into_iter().flatten().fold(0, u64::saturating_add))
    }

    /// Some servers include reasoning tokens only in the total.
    pub(crate) fn output(&self) -> u64 {
        let output = self.completion_tokens.or(self.output_tokens).unwrap_or(0);
        output.max(self.total_tokens.unwrap_or(0).saturating_sub(self.input()))
    }
}

/// One event of a streamed answer.
pub(crate) struct Chunk {
    /// The bytes of output that the event adds.
    pub new_bytes: usize,
    pub usage: Option<Usage>,
    /// Whether the model has finished. Its usage may still follow.
    pub ends_answer: bool,
    /// Whether the protocol has no event after this one.
    pub ends_stream: bool,
    /// Whether the event is only there because the gateway asked for the usage.
    pub is_only_usage: bool,
}

fn text_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(fields) => fields.values().map(text_bytes).sum(),
        _ => 0,
    }
}

impl Chunk {
    pub(crate) fn parse(protocol: Protocol, data: &str) -> Self {
        let event: Value = serde_json::from_str(data).unwrap_or_default();
        let kind = event["type"].as_str().unwrap_or_default();
        let items = |name: &str| event[name].as_array().into_iter().flatten();
        let is_given = |reason: &Value| reason.as_str().is_some_and(|reason| !reason.is_empty());
        let usage = |usage: &Value| Usage::deserialize(usage).ok();
        match protocol {
            Protocol::OpenAi => {
                let new =
                    items("choices").flat_map(|choice| [&choice["delta"], &choice["text"]]).chain([&event["delta"]]);
                Self {
                    new_bytes: new.map(text_bytes).sum(),
                    usage: usage(&event.get("response").unwrap_or(&event)["usage"]),
                    ends_answer: items("choices").any(|choice| is_given(&choice["finish_reason"])),
                    ends_stream: data == "[DONE]"
                        || matches!(kind, "response.completed" | "response.incomplete" | "response.failed"),
                    is_only_usage: !event["usage"].is_null() && event["choices"][0].is_null(),
                }
            }
            Protocol::Anthropic => Self {
                new_bytes: ["text", "thinking", "partial_json"]
                    .iter()
                    .map(|name| text_bytes(&event["delta"][name]))
                    .sum(),
                usage: usage(&event.get("message").unwrap_or(&event)["usage"]),
                ends_answer: is_given(&event["delta"]["stop_reason"]),
                ends_stream: matches!(kind, "message_stop" | "error"),
                is_only_usage: false,
            },
            Protocol::Gemini => Self {
                new_bytes: items("candidates").map(|candidate| text_bytes(&candidate["content"]["parts"])).sum(),
                usage: usage(&event["usageMetadata"]),
                ends_answer: items("candidates").any(|candidate| is_given(&candidate["finishReason"]))
                    || is_given(&event["promptFeedback"]["blockReason"]),
                ends_stream: !event["error"].is_null(),
                is_only_usage: false,
            },
        }
    }
}
