//! The result of a successful call, before it is truncated for the client.

use agsh_api::verb_spec::{Media, Object};
use serde::Serialize;
use serde_json::Value;

/// A call that is ready to be made.
#[derive(Serialize)]
pub struct Hint {
    pub tool: &'static str,
    pub args: Value,
    pub why: &'static str,
}

/// A verb's whole result.
#[derive(Default)]
pub struct Answer {
    pub fields: Object,
    /// The field that is its list.
    pub list: Option<&'static str>,
    pub hints: Vec<Hint>,
    pub media: Option<Media>,
}
