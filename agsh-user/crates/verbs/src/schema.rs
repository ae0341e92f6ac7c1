//! Generates and inspects the verbs' JSON Schemas. They are sent with every model request, so they are kept minimal.

use agsh_api::verb_spec::Object;
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use crate::json::{object, type_of};

pub(crate) fn of_input<T: JsonSchema>() -> Object {
    generate::<T>(SchemaSettings::draft2020_12().for_deserialize(), true)
}

/// Generates an output schema. It marks no field as required, because some clients also validate the structured part of
/// an error against it.
pub(crate) fn of_output<T: JsonSchema>() -> Object {
    generate::<T>(SchemaSettings::draft2020_12().for_serialize(), false)
}

fn generate<T: JsonSchema>(mut settings: SchemaSettings, is_input: bool) -> Object {
    settings.inline_subschemas = true;
    settings.meta_schema = None;
    let mut root = settings.into_generator().into_root_schema_for::<T>().to_value();
    shorten(&mut root, is_input);
    let mut root = object(root);
    root.entry("properties").or_insert_with(|| json!({}));
    root
}

fn shorten(schema: &mut Value, is_input: bool) {
    // Some clients reject boolean schemas.
    if schema.is_boolean() {
        *schema = json!({});
    }
    let Value::Object(schema) = schema else { return };
    let required = schema.get("required").and_then(Value::as_array).cloned().unwrap_or_default();
    schema.retain(|key, value| match key.as_str() {
        "title" | "description" | "format" => false,
        "required" => is_input,
        // `additionalProperties: false` is omitted, because the verb rejects an unknown argument and lists the valid
        // ones.
        "additionalProperties" => is_input && value.is_object(),
        "minimum" | "maximum" => is_input && *value != 0,
        "default" => {
            is_input && ![json!(null), json!(false), json!(0), json!(""), json!([]), json!({})].contains(value)
        }
        _ => true,
    });
    for (name, field) in schema.get_mut("properties").and_then(Value::as_object_mut).into_iter().flatten() {
        if !required.iter().any(|required| required == name) {
            drop_null(field);
        }
        shorten(field, is_input);
    }
    for (key, inner) in schema.iter_mut() {
        match (key.as_str(), inner) {
            ("anyOf" | "oneOf", Value::Array(choices)) => {
                for choice in choices {
                    shorten(choice, is_input);
                }
            }
            ("items" | "additionalProperties", inner) => shorten(inner, is_input),
            _ => {}
        }
    }
    if let Some(names) = schema.get("oneOf").and_then(constants) {
        schema.remove("oneOf");
        schema.extend([("type".into(), "string".into()), ("enum".into(), names.into())]);
    }
}

/// Removes `null` from the schema of an optional field, which is omitted rather than set to null.
fn drop_null(field: &mut Value) {
    for (key, null) in [("type", json!("null")), ("enum", Value::Null), ("anyOf", json!({ "type": "null" }))] {
        let Some(choices) = field.get_mut(key).and_then(Value::as_array_mut) else { continue };
        choices.retain(|choice| *choice != null);
        match (key, choices.as_mut_slice()) {
            ("type", [only]) => field[key] = only.take(),
            ("anyOf", [only]) => *field = only.take(),
            _ => {}
        }
    }
}

/// Collects the variant names of an enum. schemars spreads them over several schemas if any variant has a doc comment.
fn constants(choices: &Value) -> Option<Vec<Value>> {
    let names = |one: &Value| one.get("const").map(|name| vec![name.clone()]).or(one["enum"].as_array().cloned());
    Some(choices.as_array()?.iter().map(names).collect::<Option<Vec<_>>>()?.concat())
}

/// Returns the name and schema of each field of an object's schema.
pub(crate) fn fields(schema: &Object) -> impl Iterator<Item = (&String, &Value)> {
    schema.get("properties").and_then(Value::as_object).into_iter().flatten()
}

pub(crate) fn required(schema: &Object) -> impl Iterator<Item = &str> {
    schema.get("required").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
}

/// Returns whether `schema` accepts a value of the JSON type `given`.
pub(crate) fn accepts_type(schema: &Value, given: &str) -> bool {
    let fits = |expected: &Value| expected == given || (expected == "number" && given == "integer");
    match &schema["type"] {
        Value::Null => true,
        Value::Array(expected) => expected.iter().any(fits),
        expected => fits(expected),
    }
}

/// Returns the name of the first of `arguments` that has the wrong type.
pub(crate) fn mistyped_argument<'a>(schema: &'a Object, arguments: &Object) -> Option<&'a String> {
    let is_wrong = |(name, field): &(&String, &Value)| {
        arguments.get(*name).is_some_and(|value| !value.is_null() && !accepts_type(field, type_of(value)))
    };
    fields(schema).find(is_wrong).map(|(name, _)| name)
}

#[cfg(test)]
mod tests {
    use serde::{Deserialize, Serialize};

    use super::*;

    #[derive(Serialize, Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    struct Sample {
        /// A field may have the name of a keyword.
        title: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        choice: Option<Choice>,
        count: Option<u32>,
    }

    #[derive(Serialize, Deserialize, JsonSchema)]
    enum Choice {
        A,
        /// A comment.
        B,
    }

    #[test]
    fn a_schema_keeps_the_types_and_nothing_else() {
        let choice = json!({ "type": "string", "enum": ["A", "B"] });
        let mut fields = json!({ "title": { "type": "string" }, "choice": choice, "count": { "type": "integer" } });
        let input = json!({ "type": "object", "properties": fields, "required": ["title"] });
        assert_eq!(Value::from(of_input::<Sample>()), input);
        fields["count"]["type"] = json!(["integer", "null"]);
        assert_eq!(Value::from(of_output::<Sample>()), json!({ "type": "object", "properties": fields }));
    }
}
