//! Classifies a model server's finish reasons and errors. A reason that is not recognized counts as a failure.

use agsh_base::text;
use hyper::StatusCode;
use serde_json::Value;

use crate::agent::failure::{CONTEXT_FULL, Failure, MODEL_ERROR, UNAVAILABLE, WITHHELD};

/// Lowercase phrases by which servers report that a request exceeds the model's context. Few have an error code for
/// that.
const CONTEXT_FULL_PHRASES: [&str; 22] = [
    // OpenAI, DeepSeek, vLLM, OpenRouter, Mistral, LM Studio, Ollama, MiniMax, LiteLLM and others.
    "context length",
    "context_length",
    "context window",
    "context_window",
    "contextwindowexceeded",
    "maximum model length",
    // llama.cpp.
    "context size",
    "context_size",
    // Anthropic, and Amazon Bedrock.
    "prompt is too long",
    "context limit",
    "request_too_large",
    "input is too long",
    // Gemini, and GitHub Copilot.
    "input token count",
    "prompt token count",
    // Kimi.
    "exceeded model token limit",
    "total message size",
    // GLM.
    "prompt exceeds max length",
    "prompt 超长",
    // xAI, Groq, Qwen and Poolside.
    "maximum prompt length",
    "reduce the length of the messages",
    "range of input length",
    "allowed input length",
];

#[derive(Debug, Default, PartialEq)]
pub(crate) enum FinishReason {
    #[default]
    Unstated,
    Stopped,
    Calling,
    Length,
    /// A failure, with agsh's code for it and the reason that the server gave.
    Bad(&'static str, String),
}

impl FinishReason {
    /// Applies the `finish_reason` of one chunk. Once the reason is `Length` or `Bad`, a later chunk cannot replace it.
    pub(crate) fn update(&mut self, reason: &Value) {
        if reason.is_null() || reason == "" || matches!(self, Self::Length | Self::Bad(..)) {
            return;
        }
        let reason = reason.as_str().map_or_else(|| reason.to_string(), Into::into);
        *self = match reason.to_ascii_lowercase().as_str() {
            "stop" | "end_turn" | "stop_sequence" | "eos" | "eos_token" => Self::Stopped,
            "tool_calls" | "tool_use" | "function_call" => Self::Calling,
            "length" | "max_tokens" => Self::Length,
            "model_context_window_exceeded" | "context_length_exceeded" | "model_length" => {
                Self::Bad(CONTEXT_FULL, reason)
            }
            "content_filter" | "sensitive" | "safety" | "recitation" | "refusal" => Self::Bad(WITHHELD, reason),
            "network_error" | "insufficient_system_resource" | "abort" => Self::Bad(UNAVAILABLE, reason),
            _ => Self::Bad(MODEL_ERROR, reason),
        };
    }
}

/// Converts an error from the model's server or from the gateway into a failure. `status` is the HTTP status, or `None`
/// if the error arrived within a stream.
pub(crate) fn server_error(status: Option<StatusCode>, error: &Value) -> Failure {
    let message = error["message"].as_str().or(error.as_str()).map_or_else(|| error.to_string(), Into::into);
    let is_too_large = status == Some(StatusCode::PAYLOAD_TOO_LARGE);
    if error["type"] == "agsh" {
        return Failure::new(
            if is_too_large { CONTEXT_FULL } else { error["code"].as_str().unwrap_or(UNAVAILABLE) },
            message,
        );
    }
    let words = error.to_string().to_lowercase();
    // Errors about a rate limit on tokens use similar phrases, so status 429 never means a full context.
    let is_full = status != Some(StatusCode::TOO_MANY_REQUESTS)
        && CONTEXT_FULL_PHRASES.iter().any(|phrase| words.contains(phrase));
    let code = if is_full || is_too_large { CONTEXT_FULL } else { MODEL_ERROR };
    Failure::new(code, format!("the model's server says: {}", text::clip(&message)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_full_context_is_distinguished_from_other_errors() {
        let code = |status, error: Value| server_error(StatusCode::from_u16(status).ok(), &error).code;
        for message in [
            "This model's maximum context length is 65536 tokens. However, you requested 70000 tokens",
            "Your input exceeds the context window of this model.",
            "prompt is too long: 213462 tokens > 200000 maximum",
            "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575).",
            "Invalid request: Your request exceeded model token limit: 262144",
            "Prompt exceeds max length",
            "the request exceeds the available context size, try increasing it",
            "This model's maximum prompt length is 131072 but the request contains 537812 tokens.",
            "Range of input length should be [1, 129024]",
        ] {
            assert_eq!(code(400, json!({ "message": message })), CONTEXT_FULL, "{message}");
            assert_eq!(code(429, json!({ "message": message })), MODEL_ERROR, "{message}");
        }
        assert_eq!(code(400, json!({ "message": "No.", "code": "context_length_exceeded" })), CONTEXT_FULL);
        assert_eq!(code(413, json!("<html>")), CONTEXT_FULL);
        for message in ["Incorrect API key provided", "context deadline exceeded", "Too many tokens, please wait"] {
            assert_eq!(code(400, json!({ "message": message })), MODEL_ERROR, "{message}");
        }
    }

    #[test]
    fn a_later_reason_does_not_replace_a_bad_one() {
        let mut finish_reason = FinishReason::default();
        for reason in [json!(""), json!("content_filter"), Value::Null, json!("stop")] {
            finish_reason.update(&reason);
        }
        assert_eq!(finish_reason, FinishReason::Bad(WITHHELD, "content_filter".into()));
    }
}
