//! Why the agent loop stopped without an answer.

// Codes that programs can match on. They appear in the `Failed` step of `--json` and of chat.
pub(crate) const MODEL_ERROR: &str = "model_error";
pub(crate) const UNAVAILABLE: &str = "model_unavailable";
pub(crate) const CONTEXT_FULL: &str = "context_full";
pub(crate) const ANSWER_CUT: &str = "answer_cut";
pub(crate) const WITHHELD: &str = "answer_withheld";

pub(crate) struct Failure {
    pub code: String,
    pub message: String,
}

impl Failure {
    pub(crate) fn new(code: &str, message: impl Into<String>) -> Self {
        Self { code: code.into(), message: message.into() }
    }
}
