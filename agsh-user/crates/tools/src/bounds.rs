//! Applies the bounds in a server's `arguments` to a tool's schema and to its calls.

use std::sync::Arc;

use agsh_api::verb_spec::Object;
use agsh_policy::{Bound, ToolServer};
use serde_json::{Value, json};

use crate::tool::Tool;

/// A call that a bound does not allow.
pub struct Violation {
    /// The bound's key in `arguments`.
    pub key: String,
    /// A sentence that quotes none of the call's values.
    pub why: String,
}

/// If the bound with this key is for one of the tool's declared arguments, returns that.
fn argument_of<'a>(tool: &Tool, key: &'a str) -> Option<&'a str> {
    let own = [&tool.name, tool.short_name()].into_iter().find_map(|name| key.strip_prefix(name)?.strip_prefix('.'));
    Some(own.unwrap_or(key)).filter(|argument| tool.takes(argument))
}

/// Hides the pinned arguments from the model, and tells it of the other bounds.
pub fn narrow_schema(server: &ToolServer, tool: &Tool, schema: &mut Object) {
    let mut required = schema.get("required").and_then(Value::as_array).cloned().unwrap_or_default();
    let Some(properties) = schema.get_mut("properties").and_then(Value::as_object_mut) else { return };
    for (key, bound) in &server.arguments {
        let Some(argument) = argument_of(tool, key) else { continue };
        required.retain(|name| name != argument);
        if matches!(bound, Bound::Pinned(_)) {
            properties.remove(argument);
        } else if let Some(property) = properties.get_mut(argument) {
            required.push(argument.into());
            if let Some(property) = property.as_object_mut() {
                let own = property.get("description").and_then(Value::as_str).unwrap_or_default();
                let description = format!("{own} (agsh allows only {})", bound.written());
                property.insert("description".into(), description.trim_start().into());
                property.remove("default");
            }
        }
    }
    if !required.is_empty() || schema.contains_key("required") {
        schema.insert("required".into(), json!(required));
    }
}

/// Adds the pinned arguments to a call's, and checks them all. `all` are the server's tools. Returns the bounded
/// arguments, for the log.
pub fn apply(server: &ToolServer, tool: &Tool, all: &[Arc<Tool>], arguments: &mut Object) -> Result<String, Violation> {
    for (key, bound) in &server.arguments {
        if let (Some(argument), Bound::Pinned(value)) = (argument_of(tool, key), bound)
            && arguments.get(argument).is_none_or(Value::is_null)
        {
            arguments.insert(argument.into(), value.clone());
        }
    }
    let mut bounded = Vec::new();
    for (key, bound) in &server.arguments {
        let violation = |why: String| Err(Violation { key: key.clone(), why });
        if all.iter().all(|other| argument_of(other, key).is_none()) {
            return violation(format!(
                "no tool of this server has the argument `{key}`, so that bound would hold nothing. Correct the manifest."
            ));
        }
        // A server may take an argument that it does not declare, or another spelling of one.
        if arguments.keys().any(|name| !tool.takes(name)) {
            return violation(
                "the call has an argument that the tool does not declare, which no bound can check. Leave it out."
                    .into(),
            );
        }
        let Some(argument) = argument_of(tool, key) else { continue };
        match arguments.get(argument) {
            Some(value) if bound.allows(value) => bounded.push(format!("{argument}={value}")),
            _ if matches!(bound, Bound::Pinned(_)) => {
                return violation(format!("`{argument}` is pinned to {}. Leave it out.", bound.written()));
            }
            _ => return violation(format!("`{argument}` must be given, and be within {}.", bound.written())),
        }
    }
    bounded.dedup();
    Ok(bounded.join(" "))
}
