//! Redacts a call's arguments and result for the log. Names and numbers are kept, and every other value is replaced by
//! its size and a keyed hash.

use agsh_base::text;
use agsh_compare::PORTABLE_HASH_FIELD;
use agsh_compare::history::portable;
use agsh_ipc::run::RunRecord;
use agsh_policy::Recording;
use memchr::memmem;
use serde_json::{Map, Value, json};

use crate::key::DigestKey;

/// The fields that name things, and are kept. Any other text may be a file's content, so a new field is hashed until it
/// is listed here or by its verb.
const NAMES: [&str; 5] = ["argv", "cwd", "path", "run_id", "workspace"];
/// The fields of which only the size is logged, even with `--record=arguments`. They may hold a password or a query's
/// values.
const UNHASHED: [&str; 3] = ["headers", "url", "value"];
/// A call's arguments or result that are larger than this after redaction are hashed as a whole.
const MAX_OBJECT_BYTES: usize = 64 << 10;
/// The same limit for a run that records its arguments. They must fit one event.
const MAX_WHOLE_BYTES: usize = 1 << 20;

pub struct CallRedactor<'a> {
    key: &'a DigestKey,
    also_kept: &'static [&'static str],
    keeps_arguments: bool,
    workspace: String,
    run_id: String,
}

impl<'a> CallRedactor<'a> {
    /// `also_kept` lists the further fields that the verb wants logged as they are.
    pub fn new(run: &RunRecord, key: &'a DigestKey, also_kept: &'static [&'static str]) -> Self {
        let keeps_arguments = run.sealed.recording == Some(Recording::Arguments);
        Self {
            key,
            also_kept,
            keeps_arguments,
            workspace: text::from_os(&run.sealed.workspace),
            run_id: run.id.to_string(),
        }
    }

    pub fn arguments(&self, object: &Map<String, Value>) -> String {
        self.for_log(object, self.keeps_arguments)
    }

    pub fn result(&self, object: &Map<String, Value>) -> String {
        self.for_log(object, false)
    }

    fn for_log(&self, object: &Map<String, Value>, keeps_all: bool) -> String {
        let keep = |(key, value): (&String, &Value)| {
            let value = match value {
                _ if is_unhashed(key, value) && !value.is_null() => {
                    json!({ "bytes": value.as_str().map(str::len) })
                }
                Value::Null | Value::Bool(_) | Value::Number(_) => value.clone(),
                Value::Array(items) if items.is_empty() => value.clone(),
                _ if NAMES.iter().chain(self.also_kept).any(|name| name == key) => value.clone(),
                _ if keeps_all && !holds_unhashed(value) => value.clone(),
                Value::String(text) => self.digest(text),
                _ => self.digest(&value.to_string()),
            };
            (key.clone(), value)
        };
        let text = Value::Object(object.iter().map(keep).collect()).to_string();
        let most = if keeps_all { MAX_WHOLE_BYTES } else { MAX_OBJECT_BYTES };
        if text.len() > most { self.digest(&text).to_string() } else { text }
    }

    /// Returns a text's size and keyed hash. A text that contains the run's id or workspace gets a second hash with
    /// those replaced, by which `agsh diff` compares it across runs.
    fn digest(&self, text: &str) -> Value {
        let mut digest = json!({ "bytes": text.len(), "sha256": self.key.digest(text) });
        if [&self.workspace, &self.run_id].iter().any(|name| memmem::find(text.as_bytes(), name.as_bytes()).is_some()) {
            digest[PORTABLE_HASH_FIELD] = self.key.digest(&portable(text, &self.workspace, &self.run_id)).into();
        }
        digest
    }
}

/// Whether only the size of this field may be logged. That is so for a command's `env`, in whatever form it was sent.
/// It is not so for the table `env` of a child's manifest, which holds only lists and tables.
fn is_unhashed(key: &str, value: &Value) -> bool {
    let is_manifest_table =
        || value.as_object().is_some_and(|table| table.values().all(|field| field.is_array() || field.is_object()));
    UNHASHED.contains(&key) || (key == "env" && !is_manifest_table())
}

/// Whether `value` has a nested field that must not be recorded. A pipeline's steps have arguments of their own, and a
/// child's manifest has `env.set`.
fn holds_unhashed(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(holds_unhashed),
        Value::Object(fields) => {
            let is_env_set = |key: &str| key.split('.').any(|part| part == "set");
            fields.iter().any(|(key, field)| is_unhashed(key, field) || is_env_set(key) || holds_unhashed(field))
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn for_log(object: &Value, keeps_arguments: bool) -> String {
        let key = &DigestKey::new(b"key").of_user(1);
        let redactor =
            CallRedactor { key, also_kept: &[], keeps_arguments, workspace: "/ws".into(), run_id: "r1".into() };
        redactor.arguments(object.as_object().unwrap())
    }

    #[test]
    fn recorded_arguments_are_whole_but_for_what_may_hold_a_password() {
        let step = json!({ "tool": "set_env", "args": { "value": "hunter2" } });
        let logged = for_log(
            &json!({ "content": "abc", "url": "hunter2", "pipeline": [step], "manifest": { "env": { "set": { "A": "hunter2" } } } }),
            true,
        );
        assert!(logged.contains(r#""content":"abc""#) && !logged.contains("hunter2"), "{logged}");
    }

    #[test]
    fn a_commands_variables_are_neither_recorded_nor_hashed() {
        for env in [json!({ "A": "hunter2" }), json!(["A=hunter2"]), json!("A=hunter2")] {
            let logged: Value = serde_json::from_str(&for_log(&json!({ "env": env }), false)).unwrap();
            assert_eq!(logged["env"].as_object().unwrap().keys().collect::<Vec<_>>(), ["bytes"]);
            let step = json!({ "tool": "exec_command", "args": { "env": env } });
            assert!(!for_log(&json!({ "env": env, "pipeline": [step] }), true).contains("hunter2"));
        }
        assert!(for_log(&json!({ "manifest": { "env": { "pass": ["LANG"] } } }), true).contains("LANG"));
    }

    #[test]
    fn content_is_hashed_under_any_key_and_names_are_kept() {
        let arguments = json!({ "path": "a", "content": "abc", "contents": ["abc"], "size": 3 });
        let logged: Value = serde_json::from_str(&for_log(&arguments, false)).unwrap();
        let sha256 = DigestKey::new(b"key").of_user(1).digest("abc");
        assert_ne!(sha256, DigestKey::new(b"key").of_user(2).digest("abc"));
        assert_ne!(sha256, DigestKey::new(b"another").of_user(1).digest("abc"));
        assert_eq!(logged["content"], json!({ "bytes": 3, "sha256": sha256 }));
        assert_eq!(
            (&logged["path"], &logged["size"], &logged["contents"]["bytes"]),
            (&json!("a"), &json!(3), &json!(7))
        );
    }

    #[test]
    fn nothing_that_an_agent_sends_makes_a_large_event() {
        let huge = "é".repeat(1 << 20);
        assert!([false, true].iter().all(|&whole| for_log(&json!({ "path": huge }), whole).len() < 200));
    }
}
