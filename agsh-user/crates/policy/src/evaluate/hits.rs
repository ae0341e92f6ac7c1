//! Finds the rules that apply to a path or an abstract socket, and combines their effects.

use std::path::PathBuf;

use agsh_common::rights::Rights;

use crate::model::effect::{CHANGE, Conditions, DEVICES, Effect, Reach, guards_the_way, kind_granting};
use crate::model::pattern::Subject;
use crate::model::rules::{Author, Kind, List, Rule};
use crate::model::sealed::SealedManifest;

/// A rule that applies, and what it does.
#[derive(Clone, Copy, Debug)]
pub struct Hit<'a> {
    pub list: &'a List,
    pub rule: &'a Rule,
    pub effect: Effect,
}

pub fn hits<'a>(sealed: &'a SealedManifest, subject: &Subject) -> Vec<Hit<'a>> {
    let holds = |dir: &PathBuf| subject.is_within(dir);
    let is_device = DEVICES.iter().any(|device| subject.is_within(device.as_ref()));
    let in_private = (is_device || sealed.private.iter().any(holds)) && !sealed.kept.iter().any(holds);
    let is_unguarded = sealed.unguarded().any(|pattern| pattern.compare(subject).covered);
    let mut hits = Vec::new();
    for (list, rule, pattern) in sealed.lists.near(subject) {
        let list = &sealed.lists[list];
        if is_unguarded && list.author.is_guard() {
            continue;
        }
        let (rule, pattern) = (&list.rules[rule], &list.rules[rule].patterns[pattern]);
        let found = pattern.compare(subject);
        let matched = if list.kind.is_exact() { found.exact } else { found.covered };
        let on_the_way = found.on_the_way && guards_the_way(list.kind);
        let out_of_reach = if in_private { Reach::Host } else { Reach::Private };
        if (matched || on_the_way)
            && Reach::of(pattern, list, &sealed.private) != out_of_reach
            && !list.lifts(pattern, subject)
        {
            let effects =
                [matched.then(|| Effect::of(list.kind)), on_the_way.then(|| Effect::on_the_way_to(list.kind))];
            hits.extend(effects.into_iter().flatten().map(|effect| Hit { list, rule, effect }));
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

pub(crate) fn grant<'a>(hits: &[Hit<'a>], need: Rights) -> Option<Hit<'a>> {
    let (kind, _, right) = kind_granting(need);
    let grants = hits.iter().filter(|hit| hit.effect.granted.intersects(need & right));
    // Of equals this takes the last, and the manifest's own rules come after its roles'.
    let grant = grants.max_by_key(|hit| hit.list.kind == kind || hit.effect.granted.contains(CHANGE));
    grant.or_else(|| hits.iter().find(|hit| hit.effect.conditions.contains(Conditions::VETTED))).copied()
}

/// Prefers the floor to the manifest, and that to a guard, since lifting the later would not help.
pub(crate) fn firmest<'a>(hits: &[Hit<'a>], applies: impl Fn(&Hit) -> bool) -> Option<Hit<'a>> {
    hits.iter().copied().filter(applies).min_by_key(|hit| {
        (hit.list.author.is_guard(), hit.list.author == Author::Manifest, hit.list.kind == Kind::Proxied)
    })
}
