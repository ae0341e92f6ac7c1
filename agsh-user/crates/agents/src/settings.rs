//! Decides what of the user's settings a run's copy gets, and keeps that copy in step with them.

use agsh_credentials::find::{Source, redact};
use agsh_credentials::names::is_credential_name;
use serde_json::{Map, Value};

/// In a pointer, the key that matches every key.
const ANY_KEY: &str = "*";

/// Returns only the fields of `document` at the pointers `kept`.
pub(crate) fn only(document: &Value, kept: &[Vec<String>]) -> Value {
    if kept.iter().any(Vec::is_empty) {
        return document.clone();
    }
    let mut copy = Map::new();
    for (key, field) in document.as_object().into_iter().flatten() {
        let beneath = beneath(kept, key);
        if beneath.iter().any(Vec::is_empty) || (!beneath.is_empty() && field.is_object()) {
            copy.insert(key.clone(), only(field, &beneath));
        }
    }
    copy.into()
}

/// Returns `document` without the fields at the pointers `dropped`, and without credentials.
pub(crate) fn without(document: &Value, dropped: &[Vec<String>]) -> Value {
    match document {
        Value::Object(fields) => {
            let mut copy = Map::new();
            for (key, field) in fields {
                let beneath = beneath(dropped, key);
                let is_credential = field.as_str().is_some_and(|text| is_credential(key, text));
                if !is_credential && !beneath.iter().any(Vec::is_empty) {
                    copy.insert(key.clone(), without(field, &beneath));
                }
            }
            copy.into()
        }
        Value::Array(items) => items.iter().map(|item| without(item, &[])).collect(),
        // A hook's command, or one that the user has allowed, may hold a token.
        Value::String(text) => redact(text, Source::Typed).into(),
        other => other.clone(),
    }
}

/// Whether a field must be left out whole. A variable's name may say so in any part, as `AWS_BEARER_TOKEN_BEDROCK` does.
fn is_credential(key: &str, text: &str) -> bool {
    let is_variable = !key.contains(char::is_lowercase);
    let mut starts = key.match_indices('_').map(|(end, _)| &key[..end]);
    is_credential_name(key) || (is_variable && (starts.any(is_credential_name) || redact(text, Source::Typed) != text))
}

/// Returns the rest of each pointer that starts at `key`.
fn beneath(pointers: &[Vec<String>], key: &str) -> Vec<Vec<String>> {
    let split = pointers.iter().filter_map(|pointer| pointer.split_first());
    split.filter(|(first, _)| *first == key || *first == ANY_KEY).map(|(_, rest)| rest.to_vec()).collect()
}

/// Appends the items of each list in `more` to the list at the same place in `document`.
pub(crate) fn append(document: &mut Value, more: Value) {
    match (document, more) {
        (Value::Array(items), Value::Array(more)) => items.extend(more),
        (Value::Object(fields), Value::Object(more)) => {
            for (key, field) in more {
                append(fields.entry(key).or_insert(Value::Null), field);
            }
        }
        (_, Value::Null) => {}
        (other, more) => *other = more,
    }
}

/// Applies to `copy` whatever differs between `before` and `now`, which are the user's settings at the last start and
/// at this one. What only the run has changed stays.
pub(crate) fn apply_changes(copy: &mut Value, before: &Value, now: &Value) {
    if before == now {
        return;
    }
    let (Value::Object(own), Value::Object(fields)) = (&mut *copy, now) else {
        *copy = now.clone();
        return;
    };
    own.retain(|key, _| fields.contains_key(key) || before.get(key).is_none());
    for (key, field) in fields.iter().filter(|(key, field)| before.get(key) != Some(field)) {
        apply_changes(own.entry(key).or_insert(Value::Null), &before[key], field);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::document::keys;

    #[test]
    fn a_copy_has_what_is_listed_and_no_credential() {
        let real = json!({ "a": { "type": "api", "key": "k" }, "env": { "MY_TOKEN": "t", "LANG": "C" }, "theme": 1 });
        assert_eq!(
            only(&real, &[keys("/*/type"), keys("/theme")]),
            json!({ "a": { "type": "api" }, "env": {}, "theme": 1 })
        );
        assert_eq!(without(&real, &[keys("/a")]), json!({ "env": { "LANG": "C" }, "theme": 1 }));
    }

    #[test]
    fn a_credential_is_found_under_any_name() {
        let kept = json!({ "MAX_OUTPUT_TOKENS": "9", "BASE_URL": "https://example.org/v1" });
        let mut env = json!({ "AWS_BEARER_TOKEN_BEDROCK": "hidden", "DB": "postgres://me:hidden@example.org/a" });
        append(&mut env, kept.clone());
        assert_eq!(without(&env, &[]), kept);
        let allowed = json!({ "allow": ["Bash(curl -H 'Authorization: Bearer hidden' example.org)", "Bash(ls:*)"] });
        let copy = without(&allowed, &[]).to_string();
        assert!(!copy.contains("hidden") && copy.contains("example.org") && copy.contains("Bash(ls:*)"), "{copy}");
    }

    #[test]
    fn the_users_changes_reach_the_copy_and_the_runs_own_stay() {
        let before = json!({ "theme": "dark", "model": "a", "gone": 1, "deep": { "x": 1, "y": 1 } });
        let now = json!({ "theme": "dark", "model": "b", "new": 1, "deep": { "x": 2, "y": 1 } });
        let mut copy =
            json!({ "theme": "light", "model": "c", "gone": 1, "trusted": true, "deep": { "x": 1, "y": 3 } });
        apply_changes(&mut copy, &before, &now);
        assert_eq!(
            copy,
            json!({ "theme": "light", "model": "b", "new": 1, "trusted": true, "deep": { "x": 2, "y": 3 } })
        );
    }
}
