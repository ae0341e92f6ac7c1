//! Writes the canonical form of a sealed manifest, which is the text that its hash covers.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use agsh_base::text;
use agsh_patterns::address::Block;

use crate::model::http::{HttpRule, Purpose};
use crate::model::programs::ProgramRule;
use crate::model::rules::{Author, List};
use crate::model::sealed::SealedManifest;
use crate::model::switches::Switch;
use crate::syntax::groups;

/// The version of the canonical form. Raise it with any change that alters a hash.
pub const CANONICAL_FORMAT: u32 = 1;

impl SealedManifest {
    /// Returns the manifest's meaning as JSON that does not depend on how or where the manifest was written.
    pub fn canonical(&self) -> String {
        self.canonical_form().to_string()
    }

    pub fn canonical_form(&self) -> serde_json::Value {
        // Lists without carve-outs are merged, so that moving a rule to a role changes nothing.
        let mut groups: BTreeMap<(&str, bool, bool, BTreeSet<String>), BTreeSet<String>> = BTreeMap::new();
        let is_hashed =
            |list: &&List| list.author != Author::InUse && !list.author.is_guard() && !list.rules.is_empty();
        for list in self.lists.iter().filter(is_hashed) {
            let [names, carved_names] = list.names();
            let except = list.carved().map(ToString::to_string).chain(carved_names).collect();
            let key = (list.kind.key(), list.author == Author::Host, list.author == Author::Link, except);
            let entries =
                list.patterns().map(ToString::to_string).chain(list.blocks().map(Block::canonical)).chain(names);
            groups.entry(key).or_default().extend(entries);
        }
        let rules = groups.into_iter().map(|((list, floor, linked, except), rules)| {
            let mut group = serde_json::json!({ "except": except, "floor": floor, "list": list, "rules": rules });
            if linked {
                group["linked"] = true.into();
            }
            group
        });
        let texts = |paths: &[PathBuf]| paths.iter().map(text::from_os).collect::<Vec<_>>();
        let mut form = serde_json::json!({
            "env": { "pass": self.env_pass, "set": self.env_set },
            "format": CANONICAL_FORMAT,
            "home": text::from_os(&self.home),
            "http": self.http.iter().map(HttpRule::describe).collect::<BTreeSet<_>>(),
            "kept": texts(&self.kept),
            "limits": self.limits,
            "messages": { "receive": self.messages_receive, "send": self.messages_send },
            "private": texts(&self.private),
            "rules": rules.collect::<Vec<_>>(),
            "verbs": self.verbs,
            "workspace": text::from_os(&self.workspace),
        });
        // The guards are longer than any manifest and the same for every run of a release, so only their hash is
        // included.
        if self.lists.iter().any(|list| list.author == Author::Guard) {
            form["guards"] = groups::version().into();
        }
        if let Some(model) = &self.model {
            form["model"] = model.describe().into();
        }
        if let Some(engine) = self.for_engine() {
            form["engine"] = engine.canonical_form();
        }
        if !self.programs.is_empty() || !self.switches.is_empty() {
            form["programs"] = self.programs.iter().map(ProgramRule::written).collect();
            form["after"] = self.switches.iter().map(Switch::written).collect();
            for (key, purpose) in [("registries", Purpose::Registry), ("agent", Purpose::Agent)] {
                let rules = self.http.iter().filter(|rule| rule.written.purpose == Some(purpose));
                form[key] = rules.map(HttpRule::describe).collect::<BTreeSet<_>>().into_iter().collect();
            }
        }
        for (name, server) in &self.servers {
            form["servers"][name] = server.written();
            if let Some(rights) = self.server_rights.get(name) {
                form["servers"][name]["sandbox"] = rights.canonical_form();
            }
        }
        // Sort explicitly, since another crate could enable serde_json's `preserve_order` feature.
        form.sort_all_objects();
        form
    }
}
