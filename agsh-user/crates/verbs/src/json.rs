//! Helpers for results in JSON.

use agsh_api::verb_spec::Object;
use serde::Serialize;
use serde_json::Value;

/// Serializes a struct to a JSON object. Returns an empty object for any other value.
pub(crate) fn object(value: impl Serialize) -> Object {
    match serde_json::to_value(value) {
        Ok(Value::Object(fields)) => fields,
        _ => Object::new(),
    }
}

/// A predicate for `skip_serializing_if`, which keeps default values out of results.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

pub(crate) fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// Describes the fields or the type of `value`, for an error about a missing field.
pub(crate) fn describe_shape(value: &Value) -> String {
    const MAX_FIELDS: usize = 40;
    match value.as_object() {
        Some(fields) if fields.is_empty() => "no fields".into(),
        Some(fields) => {
            format!("the fields {}", fields.keys().take(MAX_FIELDS).cloned().collect::<Vec<_>>().join(", "))
        }
        None => format!("the type {}", type_of(value)),
    }
}
