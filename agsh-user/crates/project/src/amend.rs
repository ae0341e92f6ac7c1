//! Adds approved rights to a manifest's file, and leaves its comments and layout as they are.

use std::fs::File;
use std::io::{Read as _, Seek as _, Write as _};
use std::path::{Path, PathBuf};

use agsh_policy::{Pattern, Source};
use anyhow::{Context as _, ensure};
use serde_json::Value;
use toml_edit::{Array, ArrayOfTables, DocumentMut, InlineTable, Item, Table};

use crate::trust;

/// The manifest that a run was started with.
pub struct ManifestFile {
    pub path: PathBuf,
    /// What to create the file with, if the run has the default manifest.
    pub default_text: Option<String>,
    pub workspace: PathBuf,
    pub home: PathBuf,
    /// agsh's configuration directory.
    pub config: PathBuf,
}

/// One more entry for a list of a manifest.
#[derive(Clone)]
pub enum Addition {
    Entry { table: String, key: String, text: String },
    Http(InlineTable),
}

impl Addition {
    /// Converts a request's rights, as lines of a manifest, and its JSON. Returns `None` if adding entries to lists would
    /// not have the effect of the grant: for a verb, or for a right that overrides a deny.
    pub fn all_for(rights: &[String], json: &str) -> Option<Vec<Self>> {
        let mut additions = Vec::new();
        for line in rights.iter().filter(|line| !line.starts_with("net.http ")) {
            let (name, list) = line.split_once(" = ").filter(|_| !line.starts_with('#'))?;
            let (table, key) = name.split_once('.')?;
            let text = list.parse::<toml_edit::Value>().ok()?.as_array()?.get(0)?.as_str()?.to_owned();
            if text.starts_with('!') {
                return None;
            }
            additions.push(Self::Entry { table: table.into(), key: key.into(), text });
        }
        let request: Value = serde_json::from_str(json).ok()?;
        for rule in request["net"]["http"].as_array().into_iter().flatten() {
            // The reason is left out, since the agent wrote it.
            let value = |key: &'static str| match &rule[key] {
                Value::String(text) => Some((key, toml_edit::Value::from(text))),
                Value::Array(items) => Some((key, items.iter().filter_map(Value::as_str).collect())),
                _ => None,
            };
            additions
                .push(Self::Http(["url", "methods", "secret", "addresses"].into_iter().filter_map(value).collect()));
        }
        Some(additions)
    }
}

impl ManifestFile {
    /// Adds to the file as it is now. If the user trusted it before, they trust the result.
    pub fn amend(&self, additions: &[Addition]) -> anyhow::Result<()> {
        let name = self.path.display().to_string();
        let source = |text: &str| {
            let mut source = Source::new(name.clone(), text);
            source.path = Some(self.path.clone());
            source
        };
        let is_new = self.default_text.is_some() && !self.path.exists();
        // It is written in place. A rename would detach the mount that keeps a run of the Landlock tier from changing it.
        let mut file = File::options().read(true).write(true).create_new(is_new).open(&self.path)?;
        file.lock()?;
        let mut old = self.default_text.clone().filter(|_| is_new).unwrap_or_default();
        file.read_to_string(&mut old)?;
        let is_trusted = is_new || trust::is_trusted(&self.config, &source(&old))?;
        ensure!(is_trusted || self.default_text.is_none(), "it was made by someone else meanwhile");

        let mut new = self.with(source(&old).text(), additions)?;
        source(&new).manifest()?;
        if old.contains("\r\n") {
            new = new.replace('\n', "\r\n");
        }
        let mut write = |text: &str| {
            file.rewind()?;
            file.write_all(text.as_bytes())?;
            file.set_len(text.len() as u64)?;
            file.sync_all()
        };
        write(&new).inspect_err(|_| drop(write(&old)))?;
        if is_trusted { trust::add(&self.config, &source(&new)) } else { Ok(()) }
    }

    fn with(&self, text: &str, additions: &[Addition]) -> anyhow::Result<String> {
        let mut document: DocumentMut = text.parse()?;
        for addition in additions {
            match addition {
                Addition::Entry { table, key, text } => {
                    let list = slot(&mut document, table, key, Array::new().into())?.as_array_mut();
                    let list = list.with_context(|| format!("{table}.{key} is not a list"))?;
                    let text = self.portable(text);
                    if list.iter().all(|entry| entry.as_str() != Some(&text)) {
                        list.push(text);
                    }
                }
                Addition::Http(rule) => match slot(&mut document, "net", "http", ArrayOfTables::new().into())? {
                    Item::ArrayOfTables(rules) => rules.push(rule.clone().into_table()),
                    other => other.as_array_mut().context("net.http is not a list")?.push(rule.clone()),
                },
            }
        }
        Ok(document.to_string())
    }

    /// Writes a path in the workspace or the home so that it also holds in another clone.
    fn portable(&self, entry: &str) -> String {
        let beneath = |directory: &Path, variable: &str| {
            let rest = entry.strip_prefix(&Pattern::literal(directory).to_string())?;
            (rest.is_empty() || rest.starts_with('/')).then(|| format!("{variable}{rest}"))
        };
        beneath(&self.workspace, "${workspace}").or_else(|| beneath(&self.home, "~")).unwrap_or_else(|| entry.into())
    }
}

/// Returns the list `table.key`, which is `empty` if it was missing.
fn slot<'a>(document: &'a mut DocumentMut, table: &str, key: &str, mut empty: Item) -> anyhow::Result<&'a mut Item> {
    let parent = document.entry(table).or_insert_with(|| {
        let mut new = Table::new();
        new.set_implicit(true);
        new.into()
    });
    if parent.is_inline_table() {
        empty = Array::new().into();
    }
    Ok(parent.as_table_like_mut().with_context(|| format!("{table} is not a table"))?.entry(key).or_insert(empty))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rights_are_added_to_a_manifest_of_any_layout() {
        let file = ManifestFile {
            path: PathBuf::new(),
            default_text: None,
            workspace: "/home/me/app".into(),
            home: "/home/me".into(),
            config: PathBuf::new(),
        };
        let rights = [r#"fs.read = ["/home/me/docs"]"#, r#"net.connect = ["example.org:443"]"#].map(String::from);
        let json = r#"{"net": {"http": [{"url": "https://example.com/a", "reason": "the agent's words"}]}}"#;
        let additions = Addition::all_for(&rights, json).unwrap();
        for layout in [
            "",
            "[fs]\nread = [\n  'a', # kept\n]\n[[net.http]]\nurl = 'https://example.net'\n",
            "fs.read = ['a'] # kept\nnet.connect = []\n",
            "fs = { write = ['a'] } # kept\nnet = { listen = [] }\n",
        ] {
            let new = file.with(&format!("version = 1 # kept\n{layout}"), &additions).unwrap();
            let body = Source::new(String::new(), &new).manifest().unwrap();
            let entries: Vec<_> = body.lists.values().flatten().map(|entry| entry.text.as_str()).collect();
            assert!(entries.contains(&"~/docs") && entries.contains(&"example.org:443"), "{new}");
            assert_eq!(body.http.unwrap().last().unwrap().written.url, "https://example.com/a");
            assert_eq!(new.matches("# kept").count(), 1 + layout.matches("# kept").count(), "{new}");
            assert!(!new.contains("agent"));
        }
    }

    #[test]
    fn a_verb_or_an_override_cannot_be_added() {
        for right in [r#"verbs = ["http_get"]"#, r#"# overrides a.toml:1: fs.deny = ["a"]"#, r#"fs.read = ["!/a"]"#] {
            assert!(Addition::all_for(&[right.into()], "{}").is_none(), "{right}");
        }
    }
}
