//! The rules of `[[programs]]`, and which of them apply to a command.

use std::path::PathBuf;

use agsh_common::layers::MAX_PROGRAM_LAYERS;
use agsh_patterns::command::{CommandPattern, Word, name_of};
use agsh_patterns::pattern::{Pattern, Subject};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::model::loss::Loss;

/// What happens before a command starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Gate {
    #[default]
    Open,
    Ask,
    Refuse,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProgramRule {
    /// Where the rule was written, as `FILE:LINE`.
    pub origin: String,
    /// If there are any, the command must match one.
    pub commands: Vec<CommandPattern>,
    /// If there are any, one must match a `NAME=value` of the command's environment.
    pub variables: Vec<Word>,
    /// The working directories in which the rule does not apply.
    pub not_in: Vec<Pattern>,
    pub gate: Gate,
    pub reason: Option<String>,
    pub loss: Loss,
}

/// A command that is about to start.
pub struct Invocation<'a> {
    /// The program's path, as the caller gave it.
    pub program: &'a [u8],
    pub argv: &'a [Vec<u8>],
    /// Each as `NAME=value`.
    pub variables: &'a [Vec<u8>],
    /// Finds the working directory, which few rules need.
    pub cwd: &'a dyn Fn() -> Option<PathBuf>,
}

/// What the rules make of one command.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ruling {
    /// The layers that hold for the command and all that it starts.
    pub layers: u8,
    pub drops_secrets: bool,
    /// The strictest gate that is not open, with the index of its rule.
    pub gate: Option<(Gate, usize)>,
}

impl ProgramRule {
    fn applies_to(&self, command: &Invocation) -> bool {
        let (first, arguments) = command.argv.split_first().map_or((command.program, &[][..]), |(a, b)| (a, b));
        let names = [name_of(command.program), name_of(first)];
        let is_set = |pattern: &Word| command.variables.iter().any(|variable| pattern.matches(variable));
        let is_exempt = |cwd: PathBuf| self.not_in.iter().any(|pattern| pattern.compare(&Subject::path(&cwd)).exact);
        (self.commands.is_empty() || self.commands.iter().any(|pattern| pattern.matches(&names, arguments)))
            && (self.variables.is_empty() || self.variables.iter().any(is_set))
            && (self.not_in.is_empty() || !(command.cwd)().is_some_and(is_exempt))
    }

    /// Returns each rule that takes rights away, with the number of its layer.
    pub(crate) fn layers(rules: &[Self]) -> impl Iterator<Item = (usize, &Self)> {
        rules.iter().filter(|rule| !rule.loss.is_empty()).take(MAX_PROGRAM_LAYERS).enumerate()
    }

    pub fn rule_on(rules: &[Self], command: &Invocation) -> Ruling {
        let mut ruling = Ruling::default();
        for (layer, rule) in Self::layers(rules).filter(|(_, rule)| rule.applies_to(command)) {
            ruling.layers |= 1 << layer;
            ruling.drops_secrets |= rule.loss.secrets;
        }
        let gated = rules.iter().enumerate().filter(|(_, rule)| rule.gate != Gate::Open && rule.applies_to(command));
        Ruling { gate: gated.map(|(index, rule)| (rule.gate, index)).max(), ..ruling }
    }

    /// Says which commands the rule is for.
    pub fn subject(&self) -> String {
        let commands = self.commands.iter().map(|pattern| format!("`{pattern}`"));
        let variables = self.variables.iter().map(|pattern| format!("a command with {pattern}"));
        if self.commands.is_empty() { variables.collect::<Vec<_>>() } else { commands.collect() }.join(" or ")
    }

    /// Cites the rule's gate.
    pub fn cite(&self) -> String {
        let key = if self.gate == Gate::Ask { "ask" } else { "refuse" };
        format!("{}: programs.{key} for {}", self.origin, self.subject())
    }

    /// Returns a table of `[[programs]]` that has this meaning.
    pub fn written(&self) -> Value {
        let mut table = json!({
            "match": self.commands,
            "env": self.variables,
            "not_in": self.not_in,
            "drop": self.loss.written(),
            "ask": self.gate == Gate::Ask,
            "refuse": self.gate == Gate::Refuse,
        });
        drop_defaults(&mut table);
        table
    }
}

pub(crate) fn drop_defaults(table: &mut Value) {
    if let Value::Object(table) = table {
        table.retain(|_, value| ![json!([]), json!({}), json!(false), Value::Null].contains(value));
    }
}
