//! The rights that a rule of `[[programs]]` or `[[after]]` takes away.

use agsh_patterns::command::Word;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::model::http::HttpRule;
use crate::model::rules::{Kind, List, Rule, entries};

/// The words of `drop`.
pub(crate) const NET: &str = "net";
pub(crate) const SECRETS: &str = "secrets";
pub(crate) const WRITE: &str = "write";
pub(crate) const KEEP_REGISTRIES: &str = "!registries";
/// The kinds of list that can be dropped.
pub(crate) const DROPPED_KINDS: [Kind; 4] = [Kind::Deny, Kind::DenyWrite, Kind::ExecDeny, Kind::NetDeny];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[expect(clippy::struct_excessive_bools, reason = "each is a word of its own in `drop`")]
pub struct Loss {
    pub net: bool,
    pub secrets: bool,
    pub write: bool,
    pub keeps_registries: bool,
    /// The paths, addresses and host names to which `net`, `secrets` and `write` do not apply.
    pub exceptions: Vec<Rule>,
    /// The deny rules.
    pub lists: Vec<List>,
    pub verbs: Vec<Word>,
}

impl Loss {
    pub fn is_empty(&self) -> bool {
        !self.concerns_programs() && self.verbs.is_empty()
    }

    /// Whether it takes more than verbs.
    pub fn concerns_programs(&self) -> bool {
        self.net || self.secrets || self.write || !self.lists.is_empty()
    }

    /// Returns the value of a `drop` key that has this meaning.
    pub fn written(&self) -> Value {
        let words =
            [(self.net, NET), (self.secrets, SECRETS), (self.write, WRITE), (self.keeps_registries, KEEP_REGISTRIES)];
        let mut items: Vec<Value> = words.iter().filter(|(is_set, _)| *is_set).map(|(_, word)| json!(word)).collect();
        for rule in &self.exceptions {
            let texts =
                rule.patterns.iter().map(ToString::to_string).chain(rule.blocks.iter().map(ToString::to_string));
            items.extend(texts.chain(rule.names.iter().map(ToString::to_string)).map(|text| json!(format!("!{text}"))));
        }
        for list in &self.lists {
            let rules: Vec<_> = entries(list).chain(list.carved().map(|pattern| format!("!{pattern}"))).collect();
            if let Some((table, key)) = list.kind.key().split_once('.') {
                items.push(json!({ table: { key: rules } }));
            }
        }
        if !self.verbs.is_empty() {
            items.push(json!({ "verbs": self.verbs }));
        }
        items.into()
    }
}

/// Rights that a person has given back after switches took them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restored {
    /// A bit for each of those switches.
    pub switches: u8,
    pub verbs: Vec<String>,
    pub http: Vec<HttpRule>,
    pub lists: Vec<List>,
}
