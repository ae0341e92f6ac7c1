//! Fits a child's manifest inside its parent's.

use super::effect::Effect;
use super::error::Error;
use super::grant::{Grant, Wish};
use super::host::{Host, includes};
use super::http::{HttpRule, Site};
use super::judge::hits;
use super::linked;
use super::rules::{Author, Kind, List};
use super::sealed::Sealed;
use super::search::Excess;
use super::within::{cite_verb, excess};
use crate::home::Home;

/// Rules of a child that rest on its parent's grants. Finding each takes a comparison of the two manifests.
const MAX_BORROWED: usize = 16;

/// Gives `child` what it inherits, and refuses it unless it then lies inside what `parent` holds with `grants`.
/// Its rules that rest on a grant are taken out and returned, since they must end when that does.
pub fn fit(child: &mut Sealed, parent: &Sealed, grants: &[&Grant], home: &Home) -> Result<Option<Wish>, Error> {
    child.take_repositories_of(parent)?;
    inherit(child, parent, home);
    linked::keep_within(child, |path, rights| {
        hits(parent, path).iter().fold(Effect::default(), |sum, hit| sum | hit.effect).declared().contains(rights)
    });
    if let Some(engine) = child.for_engine() {
        let fitted = in_either(parent, |outer| {
            let mut engine = engine.clone();
            fit(&mut engine, outer, &[], home).map(|_| engine)
        });
        child.engine = Some(Box::new(fitted?));
    }
    let held = parent.widened(grants.iter().map(|grant| &grant.wish));
    if let Some(excess) = excess(&declared(child), &held)? {
        return Err(refusal(excess));
    }
    let mut borrowed = Wish::default();
    for _ in 0..if grants.is_empty() { 0 } else { MAX_BORROWED } {
        match excess(&declared(child), parent)? {
            None => return Ok((borrowed != Wish::default()).then_some(borrowed)),
            Some(excess) if take(child, &excess.rule, &mut borrowed) => {}
            Some(excess) => return Err(refusal(excess)),
        }
    }
    if grants.is_empty() {
        Ok(None)
    } else {
        Err(Error::TooComplex { what: "rules that rest on grants", limit: MAX_BORROWED })
    }
}

/// A child's engine may lie inside its parent or, if the parent lends it, inside the parent's engine.
fn in_either<T>(parent: &Sealed, fits: impl Fn(&Sealed) -> Result<T, Error>) -> Result<T, Error> {
    parent.for_engine().and_then(|engine| fits(&engine).ok()).map_or_else(|| fits(parent), Ok)
}

/// Until when `child` can have `wish` beside what it has been `lent` already, and still lie inside what `parent`
/// holds with `grants`. All of those hold now.
pub fn lasts(child: &Sealed, lent: &[&Grant], wish: &Wish, parent: &Sealed, grants: &[&Grant]) -> Result<u64, Error> {
    let mut ends: Vec<u64> = grants.iter().map(|grant| grant.until_nanos).chain([u64::MAX]).collect();
    ends.sort_unstable();
    ends.dedup();
    let (mut start, mut lasts) = (0, None);
    for end in ends {
        // From `start` to `end` the parent holds the same, and the child the most at the start.
        let lent = lent.iter().filter(|grant| grant.until_nanos > start).map(|grant| &grant.wish);
        let held = parent.widened(grants.iter().filter(|grant| grant.until_nanos >= end).map(|grant| &grant.wish));
        match excess(&declared(&child.widened(lent.chain([wish]))), &held)? {
            None => (start, lasts) = (end, Some(end)),
            Some(excess) => return lasts.ok_or_else(|| refusal(excess)),
        }
    }
    Ok(u64::MAX)
}

/// For a tier that does not hold every deny: `child` must lie inside `parent` by their grants alone too.
pub fn fit_without_denies(child: &Sealed, parent: &Sealed) -> Result<(), Error> {
    let undenied = |mut sealed: Sealed| {
        sealed.lists.retain(|list| list.kind.grants());
        sealed
    };
    child.for_engine().iter().try_for_each(|engine| in_either(parent, |outer| fit_without_denies(engine, outer)))?;
    excess(&undenied(declared(child)), &undenied(parent.clone()))?.map_or(Ok(()), |excess| Err(refusal(excess)))
}

fn refusal(Excess { rule, example, .. }: Excess) -> Error {
    Error::AboveParent { rule, example }
}

fn is_agshs_own_grant(list: &List) -> bool {
    list.author == Author::BuiltIn && list.kind.grants()
}

/// Without the right to read its own certificates, which a parent with no proxy has no use for.
fn declared(child: &Sealed) -> Sealed {
    let mut child = child.clone();
    child.lists.retain(|list| !(is_agshs_own_grant(list) && list.kind == Kind::Read));
    child
}

fn inherit(child: &mut Sealed, parent: &Sealed, home: &Home) {
    // The two may have been sealed by different copies of agsh.
    child.lists.retain(|list| !is_agshs_own_grant(list));
    for list in parent
        .lists
        .iter()
        .filter(|list| list.kind.restricts() || (is_agshs_own_grant(list) && list.kind != Kind::Read))
    {
        if list.kind.grants() || !child.lists.iter().any(|held| includes(held, list)) {
            child.lists.push(list.clone());
        }
    }
    child.survey.inherit(parent);
    // A secret's origins are in no deny, since they can change.
    child.http.extend(parent.http.iter().filter(|rule| rule.site == Site::OfSecret).map(HttpRule::without_methods));
    child.lists.extend((!child.http.is_empty()).then(|| Host::trust_grant(home)));

    child.model = child.model.take().or_else(|| parent.model.clone());
    let mut limits = parent.limits.clone();
    limits.overlay(&child.limits);
    child.limits = limits;

    // Where the parent cannot see the host's files, neither can the child, except those that the parent keeps.
    let new: Vec<_> = parent.private.iter().filter(|dir| !child.private.contains(dir)).cloned().collect();
    child.kept.extend(parent.kept.iter().filter(|path| new.iter().any(|dir| path.starts_with(dir))).cloned());
    child.kept.sort();
    child.private.extend(new);
    child.private.sort();
}

/// Moves the rule with this citation from `child` to `wish`, and returns whether there was one.
fn take(child: &mut Sealed, citation: &str, wish: &mut Wish) -> bool {
    let before = wish.clone();
    wish.verbs.extend(child.verbs.extract_if(.., |verb| cite_verb(verb) == citation));
    for rule in child.http.iter_mut().filter(|rule| rule.cite() == citation && !rule.written.methods.is_empty()) {
        wish.http.push(std::mem::replace(rule, rule.without_methods()));
    }
    for list in child.lists.iter_mut().filter(|list| list.kind.grants() && list.kind != Kind::Private) {
        let rules: Vec<_> = list.rules.extract_if(.., |rule| rule.cite(list.kind) == citation).collect();
        wish.lists.extend((!rules.is_empty()).then(|| List { rules, ..list.clone() }));
    }
    *wish != before
}
