//! What the broker tells an agent, in a form that belongs to no one protocol.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// A verb, as it is offered to a model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[expect(clippy::struct_excessive_bools, reason = "MCP's four hints are independent of one another")]
pub struct VerbSpec {
    pub name: String,
    pub title: String,
    pub description: String,
    pub input_schema: Map<String, Value>,
    pub output_schema: Map<String, Value>,
    pub read_only: bool,
    pub destructive: bool,
    pub idempotent: bool,
    pub open_world: bool,
}

/// The answer to a call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub is_error: bool,
    /// Stands alone, since some clients show a model nothing else.
    pub text: String,
    /// An object, or null if there is no structured part.
    pub structured: Value,
}
