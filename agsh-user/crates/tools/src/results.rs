//! Turns the result of a tool into the fields of a verb's result. Servers give data in several forms, with or without
//! an output schema, and a pipeline must find the same fields in each.

use agsh_api::verb_spec::{Media, Object};
use serde_json::Value;

use crate::messages;

/// The field of a result that is text and no JSON.
pub const TEXT: &str = "text";

pub struct ToolResult {
    pub fields: Object,
    /// The first image or sound.
    pub media: Option<Media>,
}

/// Returns the text of the result if the tool has failed.
pub fn read(mut result: Value) -> Result<ToolResult, String> {
    if result["resultType"] == "input_required" {
        return Err("it asked for further input, which agsh does not pass on".into());
    }
    let mut texts = Vec::new();
    let mut media = None;
    for block in result["content"].as_array().into_iter().flatten() {
        let text = block["text"].as_str().or(block["resource"]["text"].as_str());
        match (text, block["mimeType"].as_str().zip(block["data"].as_str())) {
            (Some(text), _) => texts.push(text.to_owned()),
            (_, Some((media_type, base64))) if media.is_none() && Media::can_show(media_type) => {
                media = Some(Media { media_type: media_type.into(), base64: base64.into() });
            }
            _ if block["type"] == "resource_link" => texts.push(block.to_string()),
            _ => texts.push("[content that agsh does not pass on]".into()),
        }
    }
    if result["isError"] == true {
        return Err(texts.join("\n"));
    }
    let value = match result["structuredContent"].take() {
        Value::Null => of_texts(&texts),
        // Python's SDK wraps whatever is not an object in this field.
        Value::Object(mut fields) if fields.len() == 1 && fields.contains_key("result") => {
            match fields.remove("result") {
                Some(Value::String(text)) => of_texts(&[text]),
                other => other.unwrap_or_default(),
            }
        }
        structured => structured,
    };
    let fields = match value {
        Value::Object(fields) => fields,
        Value::Null => Object::new(),
        Value::Array(_) => Object::from_iter([("items".into(), value)]),
        Value::String(_) => Object::from_iter([(TEXT.into(), value)]),
        _ => Object::from_iter([("result".into(), value)]),
    };
    Ok(ToolResult { fields, media })
}

/// A server without an output schema gives data as JSON in text, and often a list as one text for each item.
fn of_texts(texts: &[String]) -> Value {
    let parse =
        |text: &String| messages::parse(text.as_bytes()).ok().filter(|value| value.is_object() || value.is_array());
    let mut all = format!("[{}]", texts.join(","));
    // Parsing all at once keeps the limit on values for the whole result.
    if !texts.iter().all(|text| parse(text).is_some()) {
        all.clear();
    }
    match messages::parse(all.as_bytes()) {
        Ok(Value::Array(mut values)) if values.len() <= 1 => values.pop().unwrap_or_default(),
        Ok(values) => values,
        Err(_) => texts.join("\n").into(),
    }
}

/// Returns the field that holds a result's list. `wanted` is a field that the next step needs of each item, by which
/// one item that has a list is told from a list of items.
pub fn list_field<'a>(fields: &'a Object, wanted: Option<&str>) -> Option<&'a str> {
    let lists: Vec<_> = fields.iter().filter(|(_, value)| value.is_array()).collect();
    if let Some(wanted) = wanted {
        let with_field = lists.iter().find(|(_, items)| items[0].get(wanted).is_some());
        if with_field.is_some() || fields.contains_key(wanted) {
            return with_field.map(|(name, _)| name.as_str());
        }
    }
    if let [(name, _)] = lists[..] { Some(name) } else { None }
}
