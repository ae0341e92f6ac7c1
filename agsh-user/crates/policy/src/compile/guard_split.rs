//! Splits a manifest into two parts that are compiled separately: its own rules, and the guards that limit changes.
//!
//! Both parts have `**` rules. In one automaton their states would multiply, but in two they only add up.
//! [`agsh_common::rights::Rights::limited_by`] combines the two results.

use agsh_patterns::pattern::{Part, Pattern};

use crate::model::rules::{Author, Kind, List, Rule};
use crate::model::sealed::SealedManifest;

/// Whether `list` belongs in the guards' automaton. A write deny without `**` is cheap, and stays in the main one.
fn is_change_guard(list: &List) -> bool {
    let has_any_depth = |pattern: &Pattern| matches!(pattern, Pattern::Path(parts) if parts.contains(&Part::AnyDepth));
    let is_a_plain_deny = list.kind == Kind::DenyWrite && !list.patterns().any(has_any_depth);
    list.author.is_guard() && list.kind.restricts_only_changes() && !is_a_plain_deny
}

impl SealedManifest {
    pub(crate) fn without_guards_on_changes(&self) -> Self {
        let mut own = self.clone();
        own.lists.retain(|list| !is_change_guard(list));
        own
    }

    pub(crate) fn guards_on_changes(&self) -> impl Iterator<Item = &List> {
        self.lists.iter().filter(|list| is_change_guard(list))
    }

    /// Returns a manifest with only the guards on changes and `unguard`, plus a grant that covers all that `writer` may
    /// write.
    pub(crate) fn only_guards_on_changes(&self, writer: &Self) -> Self {
        let mut lists: Vec<List> =
            self.lists.iter().filter(|list| is_change_guard(list) || list.kind == Kind::Unguard).cloned().collect();
        for list in writer.lists.iter().filter(|list| matches!(list.kind, Kind::Write | Kind::Private)) {
            let widen = |rule: &Rule| Rule {
                patterns: rule.patterns.iter().map(widen_at_first_wildcard).collect(),
                ..rule.clone()
            };
            lists.push(List::new(Kind::Write, Author::Manifest, list.rules.iter().map(widen).collect()));
        }
        Self { lists: lists.into(), private: writer.private.clone(), kept: writer.kept.clone(), ..self.clone() }
    }
}

fn widen_at_first_wildcard(pattern: &Pattern) -> Pattern {
    match (pattern.split(), Part::parse("*")) {
        (Some((start, [_, ..])), Ok(any_name)) => Pattern::beneath(&start, &[any_name]),
        _ => pattern.clone(),
    }
}
