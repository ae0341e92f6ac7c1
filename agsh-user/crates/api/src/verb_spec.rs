//! A verb as a client sees it.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub type Object = Map<String, Value>;

/// A verb, as it is offered to a model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[expect(clippy::struct_excessive_bools, reason = "MCP's four hints are independent of one another")]
pub struct VerbSpec {
    pub name: String,
    pub description: String,
    pub input_schema: Object,
    pub output_schema: Object,
    pub read_only: bool,
    pub destructive: bool,
    pub idempotent: bool,
    pub open_world: bool,
    /// Whether the verb's result may be an image or audio.
    #[serde(default)]
    pub gives_media: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Media {
    pub media_type: String,
    pub base64: String,
}

impl Media {
    /// Whether clients can display or play this type. Any other can make a client's whole model request fail.
    pub fn can_show(media_type: &str) -> bool {
        ["image/png", "image/jpeg", "image/gif", "image/webp"].contains(&media_type) || media_type.starts_with("audio/")
    }
}
