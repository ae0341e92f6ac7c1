//! Helpers for results in JSON.

use agsh_api::verb_spec::Object;
use serde::Serialize;
use serde_json::Value;

/// The fields of a struct, which always can be written as JSON.
pub(crate) fn object(value: impl Serialize) -> Object {
    match serde_json::to_value(value) {
        Ok(Value::Object(fields)) => fields,
        _ => Object::new(),
    }
}

/// For `skip_serializing_if`, so that a result says only what is news.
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

/// What a value has to offer, for an error about what it lacks.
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
