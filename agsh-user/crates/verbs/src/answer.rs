//! The result of a successful call, before it is truncated for the client.

use agsh_api::verb_spec::{Media, Object};
use serde::Serialize;
use serde_json::Value;

/// A suggested next call, complete with its arguments.
#[derive(Serialize)]
pub struct Hint {
    pub tool: &'static str,
    pub args: Value,
    pub why: &'static str,
}

/// A verb's complete result.
#[derive(Default)]
pub struct Answer {
    pub fields: Object,
    /// The name of the field that holds the result's list, if it has one.
    pub list: Option<String>,
    /// Whether the result is only the text in its one field, which the client then gets as it is.
    pub is_text: bool,
    pub hints: Vec<Hint>,
    pub media: Option<Media>,
}
