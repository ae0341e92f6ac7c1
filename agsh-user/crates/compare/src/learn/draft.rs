//! Collects the keys of a learned manifest and writes them as TOML.

use std::collections::BTreeMap;
use std::fmt::Write as _;

use agsh_policy::decision::quote;

/// A list whose entries fit in this many columns is written on one line.
const MAX_INLINE_COLUMNS: usize = 100;

/// The keys and values of a learned manifest, before they are written as TOML.
#[derive(Default)]
pub(crate) struct Draft {
    /// For each key that holds a list, its entries as TOML, each with an optional comment.
    pub lists: BTreeMap<&'static str, Vec<(String, Option<&'static str>)>>,
    /// The other keys, each with its value as TOML.
    pub values: BTreeMap<String, String>,
    /// The keys that cannot be written because the log redacts their values.
    pub left_out: Vec<String>,
    /// The tables of `[[programs]]`, `[[after]]` and `[servers]`, as TOML.
    pub tables: Vec<String>,
}

impl Draft {
    pub(crate) fn add(&mut self, key: &'static str, entry: &str) {
        self.add_toml(key, quote(entry), None);
    }

    pub(crate) fn add_toml(&mut self, key: &'static str, entry: String, comment: Option<&'static str>) {
        let list = self.lists.entry(key).or_default();
        if list.iter().all(|(known, _)| *known != entry) {
            list.push((entry, comment));
        }
    }

    pub(crate) fn write(mut self) -> String {
        let mut values = std::mem::take(&mut self.values);
        for (key, entries) in self.lists {
            let short = entries.iter().map(|(entry, _)| entry.as_str()).collect::<Vec<_>>().join(", ");
            let mut long = String::from("\n");
            for (entry, comment) in &entries {
                let comment = comment.map(|comment| format!(" # {comment}")).unwrap_or_default();
                let _ = writeln!(long, "    {entry},{comment}");
            }
            let is_short = short.len() <= MAX_INLINE_COLUMNS && entries.iter().all(|(_, comment)| comment.is_none());
            values.insert(key.into(), format!("[{}]", if is_short { short } else { long }));
        }
        let tables = ["", "fs", "exec", "net", "env", "messages", "limits", "budget", "quiet"];
        let mut values: Vec<_> =
            values.iter().map(|(key, value)| (key.split_once('.').unwrap_or(("", key)), value)).collect();
        values.sort_by_key(|((table, key), _)| {
            (tables.iter().position(|known| known == table).unwrap_or(tables.len()), *table, key.starts_with("deny"))
        });
        let mut text = String::from("version = 1\n");
        let mut current_table = "";
        for ((table, key), value) in values {
            if table != current_table {
                current_table = table;
                let _ = writeln!(text, "\n[{table}]");
            }
            let _ = writeln!(text, "{key} = {value}");
        }
        for table in self.tables {
            let _ = write!(text, "\n{table}");
        }
        text
    }
}
