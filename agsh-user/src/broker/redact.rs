//! What the log keeps of a call: names and numbers as they are, and of everything else a size and a hash.

use serde_json::{Map, Value, json};
use sha2::{Digest as _, Sha256};

/// The fields that name things. Any other text may be a file's content, so one that a verb gains later
/// is hashed until it is listed here.
const NAMES: [&str; 5] = ["argv", "cwd", "path", "run_id", "workspace"];
/// The longest text that is kept as it is: room for a path of `PATH_MAX` and a sentence about it.
const MAX_TEXT_BYTES: usize = 8 << 10;
/// The same for all of a call's arguments or result.
const MAX_OBJECT_BYTES: usize = 64 << 10;

pub fn for_log(object: &Map<String, Value>) -> String {
    let keep = |(key, value): (&String, &Value)| {
        let value = match value {
            Value::Null | Value::Bool(_) | Value::Number(_) => value.clone(),
            Value::Array(items) if items.is_empty() => value.clone(),
            _ if NAMES.contains(&key.as_str()) => value.clone(),
            Value::String(text) => digest(text),
            _ => digest(&value.to_string()),
        };
        (key.clone(), value)
    };
    let text = Value::Object(object.iter().map(keep).collect()).to_string();
    if text.len() > MAX_OBJECT_BYTES { digest(&text).to_string() } else { text }
}

fn digest(text: &str) -> Value {
    json!({ "bytes": text.len(), "sha256": hex::encode(Sha256::digest(text)) })
}

/// Bounds a text that an agent chose. The middle goes, since an error gives its cause last.
pub fn clip(text: &str) -> String {
    if text.len() <= MAX_TEXT_BYTES {
        return text.into();
    }
    let half = MAX_TEXT_BYTES / 2;
    format!("{}...{}", &text[..text.floor_char_boundary(half)], &text[text.ceil_char_boundary(text.len() - half)..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn content_is_hashed_under_any_key_and_names_are_kept() {
        let arguments = json!({ "path": "a", "content": "abc", "contents": ["abc"], "size": 3 });
        let logged: Value = serde_json::from_str(&for_log(arguments.as_object().unwrap())).unwrap();
        let sha256 = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
        assert_eq!(logged["content"], json!({ "bytes": 3, "sha256": sha256 }));
        assert_eq!(
            (&logged["path"], &logged["size"], &logged["contents"]["bytes"]),
            (&json!("a"), &json!(3), &json!(7))
        );
    }

    #[test]
    fn nothing_that_an_agent_sends_makes_a_large_event() {
        let huge = "é".repeat(1 << 20);
        assert!(for_log(json!({ "path": huge }).as_object().unwrap()).len() < 200);
        assert_eq!(clip(&huge).len(), MAX_TEXT_BYTES + 3);
    }
}
