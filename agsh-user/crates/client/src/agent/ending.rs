//! What a server's finish reason or error means for the loop. Only a reason that is known to be good ends it well.

use agsh_base::text;
use hyper::StatusCode;
use serde_json::Value;

use crate::agent::Stop;
use crate::agent::reply::Reply;

pub(crate) const MODEL_ERROR: &str = "model_error";
pub(crate) const UNAVAILABLE: &str = "model_unavailable";
pub(crate) const CONTEXT_FULL: &str = "context_full";
const ANSWER_CUT: &str = "answer_cut";
const WITHHELD: &str = "answer_withheld";

/// How servers say that a request does not fit the model's context, in small letters. Few have a code for it.
const FULL_CONTEXT: [&str; 22] = [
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
/// The loop sets no limit on output, and no server's own is this low. So a reply that is cut this soon after a longer
/// prompt has reached the end of the context.
const FEW_TOKENS: u64 = 1000;

#[derive(Debug, Default, PartialEq)]
pub(crate) enum Ending {
    #[default]
    Unstated,
    Stopped,
    Calling,
    Length,
    /// With the code of the failure, and the server's reason.
    Bad(&'static str, String),
}

impl Ending {
    /// Takes a chunk's `finish_reason`. A later one never makes up for a bad one.
    pub(crate) fn take(&mut self, reason: &Value) {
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

impl Reply {
    /// Fails unless the reply is a whole answer, or has calls that the loop can respond to.
    pub(crate) fn check(&self) -> Result<(), Stop> {
        if let Some(refusal) = self.extra.get("refusal").and_then(Value::as_str).filter(|words| !words.is_empty()) {
            return Err(Stop::new(WITHHELD, format!("the model refused: {}", text::clip(refusal))));
        }
        match &self.ending {
            Ending::Bad(code, reason) => {
                let what = match *code {
                    CONTEXT_FULL => "the model's context is full",
                    WITHHELD => "the model's server withheld the answer",
                    UNAVAILABLE => "the model's server broke off its answer",
                    _ => "the model's reply ended in a way that agsh does not know to be good",
                };
                Err(Stop::new(code, format!("{what} (finish_reason {})", text::clip(reason))))
            }
            Ending::Length if self.usage.completion < FEW_TOKENS && self.usage.prompt > FEW_TOKENS => {
                Err(Stop::new(CONTEXT_FULL, "the model's context filled up while it answered"))
            }
            _ if !self.calls.is_empty() => Ok(()),
            Ending::Stopped => Ok(()),
            Ending::Length => Err(Stop::new(ANSWER_CUT, "the model ran out of room before it had answered")),
            Ending::Calling => {
                Err(Stop::new(MODEL_ERROR, "the model stopped in order to call a tool, but made no call"))
            }
            Ending::Unstated => Err(Stop::new(
                UNAVAILABLE,
                "the model's server ended its answer with no finish_reason, so it may not be whole",
            )),
        }
    }
}

/// `status` is that of the response, unless the error came within a stream.
pub(crate) fn complaint(status: Option<StatusCode>, error: &Value) -> Stop {
    let message = error["message"].as_str().or(error.as_str()).map_or_else(|| error.to_string(), Into::into);
    let is_too_large = status == Some(StatusCode::PAYLOAD_TOO_LARGE);
    if error["type"] == "agsh" {
        return Stop::new(
            if is_too_large { CONTEXT_FULL } else { error["code"].as_str().unwrap_or(UNAVAILABLE) },
            message,
        );
    }
    let words = error.to_string().to_lowercase();
    // A limit on tokens a minute is put in much the same words.
    let is_full = status != Some(StatusCode::TOO_MANY_REQUESTS) && FULL_CONTEXT.iter().any(|sign| words.contains(sign));
    let code = if is_full || is_too_large { CONTEXT_FULL } else { MODEL_ERROR };
    Stop::new(code, format!("the model's server says: {}", text::clip(&message)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_full_context_is_told_from_other_errors() {
        let code = |status, error: Value| complaint(StatusCode::from_u16(status).ok(), &error).code;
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
    fn a_good_reason_does_not_make_up_for_a_bad_one() {
        let mut ending = Ending::default();
        for reason in [json!(""), json!("content_filter"), Value::Null, json!("stop")] {
            ending.take(&reason);
        }
        assert_eq!(ending, Ending::Bad(WITHHELD, "content_filter".into()));
    }
}
