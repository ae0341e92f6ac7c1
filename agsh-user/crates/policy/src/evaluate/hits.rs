//! Finds the rules that apply to a path or an abstract socket, and combines their effects.

use std::path::PathBuf;

use agsh_common::rights::Rights;
use agsh_patterns::pattern::Subject;

use crate::model::effect::{CHANGE, Conditions, DEVICES, Effect, Reach, kind_granting, protects_ancestors};
use crate::model::rules::{Author, Kind, List, Rule};
use crate::model::sealed::SealedManifest;

/// A rule that applies to a subject, and its effect on it.
#[derive(Clone, Copy, Debug)]
pub struct Hit<'a> {
    pub list: &'a List,
    pub rule: &'a Rule,
    pub effect: Effect,
}

/// Returns every rule that applies to `subject`, in the order of the lists.
pub fn hits<'a>(sealed: &'a SealedManifest, subject: &Subject) -> Vec<Hit<'a>> {
    let holds = |dir: &PathBuf| subject.is_within(dir);
    let is_device = DEVICES.iter().any(|device| subject.is_within(device.as_ref()));
    let in_private = (is_device || sealed.private.iter().any(holds)) && !sealed.kept.iter().any(holds);
    let is_unguarded = sealed.unguarded().any(|pattern| pattern.compare(subject).covered);
    let mut hits = Vec::new();
    for (list, rule, pattern) in sealed.lists.candidates(subject) {
        let list = &sealed.lists[list];
        if is_unguarded && list.author.is_guard() {
            continue;
        }
        let rule = &list.rules[rule];
        let pattern = &rule.patterns[pattern];
        let found = pattern.compare(subject);
        let matched = if list.kind.is_exact() { found.exact } else { found.covered };
        let is_ancestor = found.is_ancestor && protects_ancestors(list.kind);
        let excluded_side = if in_private { Reach::Host } else { Reach::Private };
        if (matched || is_ancestor)
            && Reach::of(pattern, list, &sealed.private) != excluded_side
            && !list.lifts(pattern, subject)
        {
            if matched {
                hits.push(Hit { list, rule, effect: Effect::of(list.kind) });
            }
            if is_ancestor {
                hits.push(Hit { list, rule, effect: Effect::for_ancestor_of(list.kind) });
            }
        }
    }
    hits
}

pub(crate) fn rights(hits: &[Hit]) -> Rights {
    hits.iter().fold(Effect::default(), |sum, hit| sum | hit.effect).rights()
}

pub(crate) fn missing(hits: &[Hit], need: Rights) -> Rights {
    need.without(rights(hits))
}

/// Returns the rule to cite for allowing `need`.
pub(crate) fn granting_hit<'a>(hits: &[Hit<'a>], need: Rights) -> Option<Hit<'a>> {
    let (kind, _, right) = kind_granting(need);
    let grants = hits.iter().filter(|hit| hit.effect.granted.intersects(need & right));
    // `max_by_key` returns the last of equal elements, which prefers the manifest's own rules to those of its roles.
    let grant = grants.max_by_key(|hit| hit.list.kind == kind || hit.effect.granted.contains(CHANGE));
    grant.or_else(|| hits.iter().find(|hit| hit.effect.conditions.contains(Conditions::VETTED))).copied()
}

/// Returns the applicable hit to cite for a denial. It prefers the floor, and then the manifest, a guard, a rule for
/// programs and a switch, because lifting a weaker rule would not help while a stronger one applies.
pub(crate) fn strongest_hit<'a>(hits: &[Hit<'a>], applies: impl Fn(&Hit) -> bool) -> Option<Hit<'a>> {
    hits.iter().copied().filter(applies).min_by_key(|hit| {
        (
            hit.list.author == Author::Switch,
            hit.list.author == Author::Program,
            hit.list.author.is_guard(),
            hit.list.author == Author::Manifest,
            hit.list.kind == Kind::Proxied,
        )
    })
}
