//! Expands the templates of an `[agent]` table, from the user's variables and the agent's real settings.
//!
//! `${NAME}` is a variable, and `${FILE#POINTER}` a field of one of the table's files. They can be nested. A template in
//! which something is unset or empty has no value.

use std::collections::BTreeMap;
use std::path::PathBuf;

use agsh_base::text;
use serde_json::Value;

/// One of the user's real files.
pub(crate) struct RealFile {
    pub path: PathBuf,
    pub content: Value,
}

#[derive(Default)]
pub(crate) struct Lookup {
    pub home: PathBuf,
    /// The user's environment, then the variables in the agent's settings, and agsh's own names, which are lowercase.
    pub variables: BTreeMap<String, String>,
    pub files: BTreeMap<String, RealFile>,
}

impl Lookup {
    pub(crate) fn field(&self, reference: &str) -> Option<&Value> {
        let (file, pointer) = reference.split_once('#')?;
        self.files.get(file)?.content.pointer(pointer)
    }

    /// Returns the text of a variable or a field.
    pub(crate) fn get(&self, reference: &str) -> Option<&str> {
        let value =
            if reference.contains('#') { self.field(reference)?.as_str()? } else { self.variables.get(reference)? };
        Some(value.trim()).filter(|value| !value.is_empty())
    }

    pub(crate) fn expand(&self, template: &str) -> Option<String> {
        // The text so far, followed by the name so far of each `${` that is still open.
        let mut open = vec![String::new()];
        let mut rest = template;
        if let Some(beneath) = template.strip_prefix('~').filter(|beneath| beneath.starts_with('/')) {
            open[0] = text::from_os(&self.home);
            rest = beneath;
        }
        while let Some(next) = rest.chars().next() {
            rest = &rest[next.len_utf8()..];
            if next == '$' && rest.starts_with('{') {
                rest = &rest[1..];
                open.push(String::new());
            } else if next == '}' && open.len() > 1 {
                let value = self.get(&open.pop()?)?;
                open.last_mut()?.push_str(value);
            } else {
                open.last_mut()?.push(next);
            }
        }
        open.pop().filter(|_| open.is_empty())
    }

    pub(crate) fn first(&self, templates: &[String]) -> Option<String> {
        templates.iter().find_map(|template| self.expand(template))
    }

    /// Expands each key and string in `value`, and leaves out those that have no value.
    pub(crate) fn expand_all(&self, value: &Value) -> Option<Value> {
        Some(match value {
            Value::String(template) => self.expand(template)?.into(),
            Value::Array(items) => items.iter().filter_map(|item| self.expand_all(item)).collect(),
            Value::Object(fields) => {
                fields.iter().filter_map(|(key, field)| Some((self.expand(key)?, self.expand_all(field)?))).collect()
            }
            other => other.clone(),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn templates_nest_and_values_stay_text() {
        let content = json!({ "chosen": "a", "providers": { "a": { "url": "${B}}" } } });
        let lookup = Lookup {
            home: "/home/me".into(),
            variables: [("B".into(), "b".into()), ("EMPTY".into(), String::new())].into(),
            files: [("f".into(), RealFile { path: PathBuf::new(), content })].into(),
        };
        for (template, expected) in [
            ("~/${B}/{x,y}", Some("/home/me/b/{x,y}")),
            ("${f#/providers/${f#/chosen}/url}", Some("${B}}")),
            ("${EMPTY}/a", None),
            ("${f#/providers}", None),
            ("${B", None),
        ] {
            assert_eq!(lookup.expand(template).as_deref(), expected, "{template}");
        }
    }
}
