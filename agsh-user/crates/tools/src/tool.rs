//! A tool's definition, as it is pinned and as it becomes a verb.

use std::collections::BTreeMap;

use agsh_api::verb_spec::{Object, VerbSpec};
use agsh_policy::{ToolServer, split_tool_verb};
use serde_json::{Value, json};

/// The limits on one server's tools. Each definition goes into every request to a model.
const MAX_TOOLS: usize = 256;
const MAX_BYTES: usize = 1 << 20;
/// The parts of a definition that agsh uses or passes on, and so pins.
const PINNED_KEYS: [&str; 4] = ["description", "inputSchema", "outputSchema", "annotations"];

/// The pinned parts of each tool, by its name.
pub(crate) type Definitions = BTreeMap<String, Value>;

/// Adds one page of a server's list.
pub(crate) fn add_definitions(definitions: &mut Definitions, listed: Value) -> Result<(), String> {
    let Value::Array(tools) = listed else { return Err("it listed no tools".into()) };
    for tool in tools {
        let name = tool["name"].as_str().ok_or("it listed a tool without a name")?;
        let parts = PINNED_KEYS.into_iter().filter(|key| !tool[key].is_null()).map(|key| (key, tool[key].clone()));
        definitions.insert(name.into(), parts.collect());
        if definitions.len() > MAX_TOOLS {
            return Err(format!("it has over {MAX_TOOLS} tools"));
        }
    }
    if json!(definitions).to_string().len() > MAX_BYTES {
        return Err(format!("the definitions of its tools are over {} MiB", MAX_BYTES >> 20));
    }
    Ok(())
}

#[derive(PartialEq)]
pub struct Tool {
    /// The name by which the server knows it.
    pub name: String,
    pub verb: String,
    pub(crate) definition: Value,
}

impl Tool {
    /// Returns the tool's name as a manifest has it, which is the end of its verb.
    pub fn short_name(&self) -> &str {
        split_tool_verb(&self.verb).map_or("", |(_, name)| name)
    }

    pub fn is_read_only(&self, server: &ToolServer) -> bool {
        self.definition["annotations"]["readOnlyHint"] == true
            || server.read_only.iter().any(|name| name == self.short_name())
    }

    pub(crate) fn takes(&self, argument: &str) -> bool {
        self.definition["inputSchema"]["properties"].get(argument).is_some()
    }

    /// No output schema is passed on, since a result that was cut to size would not match it.
    pub fn spec(&self, server: &ToolServer) -> VerbSpec {
        let hints = &self.definition["annotations"];
        let read_only = self.is_read_only(server);
        let mut input_schema = self.definition["inputSchema"].as_object().cloned().unwrap_or_default();
        input_schema.insert("type".into(), "object".into());
        if !input_schema.get("properties").is_some_and(Value::is_object) {
            input_schema.insert("properties".into(), json!({}));
        }
        VerbSpec {
            name: self.verb.clone(),
            description: self.definition["description"].as_str().unwrap_or_default().into(),
            input_schema,
            output_schema: Object::new(),
            read_only,
            destructive: !read_only && hints["destructiveHint"] != false,
            idempotent: hints["idempotentHint"] == true,
            open_world: hints["openWorldHint"] != false,
            gives_media: true,
        }
    }
}
