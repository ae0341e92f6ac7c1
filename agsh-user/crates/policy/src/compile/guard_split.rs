//! Splits a manifest in two for the automata: its own rules, and the guards' limits on changes.
//!
//! Both have rules for names at any depth, whose states would multiply in one automaton. Side by side they only add up.
//! [`agsh_common::rights::Rights::limited_by`] joins the two answers.

use crate::model::pattern::{Part, Pattern};
use crate::model::rules::{Author, Kind, List, Rule};
use crate::model::sealed::SealedManifest;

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

    /// Those guards, beside a grant of at least all that `writer` may write.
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
