//! Copies the rules for programs, the switches and the servers that the run called into a learned manifest.

use std::fmt::Write as _;

use agsh_base::text;
use agsh_manifest::AccessQuery;
use agsh_policy::{Author, Kind, ProgramRule, SealedManifest, Switch, glob, split_tool_verb};
use serde_json::{Value, json};

use crate::canonical::change_strings;
use crate::learn::draft::Draft;
use crate::learn::learner::{Learner, has_rule};

impl Learner<'_> {
    pub(super) fn add_tables(&self, draft: &mut Draft) {
        let original = self.original();
        let programs =
            original.programs.iter().map(ProgramRule::written).map(|table| ("[[programs]]".to_owned(), table));
        let switches = original.switches.iter().map(Switch::written).map(|table| ("[[after]]".to_owned(), table));
        let mut tables: Vec<_> = programs.chain(switches).collect();
        for (name, server) in &original.servers {
            let tool_of = |query: &AccessQuery| match query {
                AccessQuery::Verb(verb) => {
                    split_tool_verb(verb).filter(|(server, _)| server == name).map(|(_, tool)| tool.to_owned())
                }
                _ => None,
            };
            let tools: Vec<_> = self.trace.allowed.iter().filter_map(tool_of).collect();
            // A switch may not name a server that is missing.
            if tools.is_empty() && original.switches.is_empty() {
                continue;
            }
            let mut table = server.written();
            table["tools"] = tools.into();
            if let Some(rights) = original.server_rights.get(name) {
                self.add_rights(&mut table, rights);
            }
            tables.push((format!("[servers.{name}]"), table));
        }

        let workspace = text::from_os(&original.workspace);
        let spellings = [glob::escape(workspace.as_bytes()), workspace];
        for (heading, mut table) in tables {
            for spelling in &spellings {
                change_strings(&mut table, &|text| text::replace_path(text, spelling, "${workspace}"));
            }
            let mut text = heading + "\n";
            for (key, value) in table.as_object().into_iter().flatten() {
                let _ = toml::Value::try_from(value).map(|value| writeln!(text, "{key} = {value}"));
            }
            draft.tables.push(text);
        }
    }

    /// Copies a local server's grants. Its sandbox is a run of its own, so this run's log cannot narrow them.
    fn add_rights(&self, table: &mut Value, rights: &SealedManifest) {
        let mut add = |key: &str, entry: Value| {
            let list = &mut table[key];
            *list = list.as_array().into_iter().flatten().cloned().chain([entry]).collect();
        };
        for list in rights.lists.iter().filter(|list| list.author == Author::Manifest && list.kind != Kind::Proxied) {
            let known = if list.kind.restricts() { self.original() } else { self.baseline.sealed() };
            let patterns =
                list.patterns().filter(|pattern| !has_rule(known, list.kind, pattern)).map(ToString::to_string);
            let entries: Vec<_> =
                patterns.chain(list.blocks().map(ToString::to_string)).chain(list.names().concat()).collect();
            let carved = list.carved().filter(|_| !entries.is_empty()).map(|pattern| format!("!{pattern}"));
            if !list.kind.key().starts_with("quiet") {
                entries.iter().cloned().chain(carved).for_each(|entry| add(list.kind.key(), entry.into()));
            }
        }
        for rule in rights.http.iter().map(|rule| &rule.written) {
            let mut entry = json!({ "url": rule.url, "methods": rule.methods, "addresses": rule.addresses });
            if let Some(secret) = &rule.secret {
                entry["secret"] = secret.as_str().into();
            }
            add("net.http", entry);
        }
        for name in rights.env_pass.iter().filter(|name| !self.baseline.sealed().env_pass.contains(name)) {
            add("env.pass", name.as_str().into());
        }
        for (name, value) in &rights.env_set {
            table[format!("env.set.{name}")] = value.as_str().into();
        }
    }
}
