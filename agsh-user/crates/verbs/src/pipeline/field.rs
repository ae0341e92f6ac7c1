//! Selects the field of a value that a pipeline step names.

use serde_json::Value;

/// The field name that selects the whole value.
pub(crate) const WHOLE: &str = ".";

/// Returns the field `name` of `value`. A value that is not an object has no fields, and is returned whole.
pub(crate) fn select<'a>(value: &'a Value, name: &str) -> Option<&'a Value> {
    if name == WHOLE || !value.is_object() { Some(value) } else { value.get(name) }
}
