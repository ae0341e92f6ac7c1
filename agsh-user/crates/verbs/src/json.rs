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
