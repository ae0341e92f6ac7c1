//! What the log keeps of a call: names and numbers as they are, and of everything else a size and a hash.

use serde_json::{Map, Value, json};
use sha2::{Digest as _, Sha256};

/// The fields that name things. Any other text may be a file's content, so one that a verb gains later
/// is hashed until it is listed here or by the verb.
const NAMES: [&str; 5] = ["argv", "cwd", "path", "run_id", "workspace"];
/// A short value can be guessed from its hash, and these may hold a password or a query's values.
const UNHASHED: [&str; 3] = ["headers", "url", "value"];
/// The most that is kept of all of a call's arguments or result.
const MAX_OBJECT_BYTES: usize = 64 << 10;

pub fn for_log(object: &Map<String, Value>, also_kept: &[&str]) -> String {
    let keep = |(key, value): (&String, &Value)| {
        let value = match value {
            _ if UNHASHED.contains(&key.as_str()) && !value.is_null() => {
                json!({ "bytes": value.as_str().map(str::len) })
            }
            Value::Null | Value::Bool(_) | Value::Number(_) => value.clone(),
            Value::Array(items) if items.is_empty() => value.clone(),
            _ if NAMES.iter().chain(also_kept).any(|name| name == key) => value.clone(),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn content_is_hashed_under_any_key_and_names_are_kept() {
        let arguments = json!({ "path": "a", "content": "abc", "contents": ["abc"], "size": 3 });
        let logged: Value = serde_json::from_str(&for_log(arguments.as_object().unwrap(), &[])).unwrap();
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
        assert!(for_log(json!({ "path": huge }).as_object().unwrap(), &[]).len() < 200);
    }
}
