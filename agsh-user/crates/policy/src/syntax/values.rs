//! Reads single TOML values (strings, lists and tables), with errors that point at the value.

use std::ops::Range;

use agsh_patterns::pattern::MAX_RULE_BYTES;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::error::{Error, suggest};
use crate::model::rules::MAX_REASON_BYTES;
use crate::syntax::source::Source;

pub(crate) type Value<'i> = Spanned<DeValue<'i>>;

impl Source {
    /// Reads a list of strings, and validates each with `check`.
    pub(crate) fn names(
        &self,
        key: &str,
        value: &Value,
        check: fn(&str) -> Result<(), String>,
    ) -> Result<Vec<String>, Error> {
        let checked = |entry: Entry| match check(&entry.text) {
            Ok(()) => Ok(entry.text),
            Err(problem) => Err(self.error(entry.span, &problem)),
        };
        self.entries(key, value)?.into_iter().map(checked).collect()
    }

    pub(crate) fn entries(&self, key: &str, value: &Value) -> Result<Vec<Entry>, Error> {
        let items =
            value.get_ref().as_array().ok_or_else(|| self.type_error(key, value, "a list, as in [\"a\", \"b\"]"))?;
        let mut entries = Vec::new();
        for item in items {
            let Some(table) = item.get_ref().as_table() else {
                entries.push(self.entry(key, item, None)?);
                continue;
            };
            if let Some(other) = table.keys().find(|name| !["rule", "reason"].contains(&name.get_ref().as_ref())) {
                let advice = suggest(other.get_ref(), ["rule", "reason"]);
                return Err(self.error(other.span(), &format!("unknown key `{}`; {advice}", other.get_ref())));
            }
            let reason = table.get("reason").map(|reason| self.string(key, reason, MAX_REASON_BYTES)).transpose()?;
            let missing = || self.error(item.span(), "`rule` is missing; write { rule = \"...\", reason = \"...\" }");
            let rule = table.get("rule").ok_or_else(missing)?;
            for rule in rule.get_ref().as_array().map_or(std::slice::from_ref(rule), |rules| rules) {
                entries.push(self.entry(key, rule, reason)?);
            }
        }
        Ok(entries)
    }

    fn entry(&self, key: &str, value: &Value, reason: Option<&str>) -> Result<Entry, Error> {
        let text = self.string(key, value, MAX_RULE_BYTES)?;
        Ok(Entry { text: text.into(), span: value.span(), reason: reason.map(Into::into) })
    }

    /// Reads a string and trims its whitespace. A deny rule with a stray space would silently match nothing.
    pub(crate) fn string<'v>(&self, key: &str, value: &'v Value, max_bytes: usize) -> Result<&'v str, Error> {
        let text = value.get_ref().as_str().ok_or_else(|| self.type_error(key, value, "a string in quotes"))?;
        if text.len() > max_bytes {
            return Err(self.error(value.span(), &format!("this passes the limit of {max_bytes} bytes; shorten it")));
        }
        Ok(text.trim())
    }

    pub(crate) fn as_table<'v, 'i>(&self, key: &str, value: &'v Value<'i>) -> Result<&'v DeTable<'i>, Error> {
        value.get_ref().as_table().ok_or_else(|| self.type_error(key, value, &format!("a table, as in [{key}]")))
    }

    pub(crate) fn type_error(&self, key: &str, value: &Value, wanted: &str) -> Error {
        self.error(value.span(), &format!("`{key}` cannot take this {}; write {wanted}", value.get_ref().type_str()))
    }
}

/// One string of a list, with its position in the file.
#[derive(Clone, Debug)]
pub struct Entry {
    pub text: String,
    pub span: Range<usize>,
    pub reason: Option<String>,
}
