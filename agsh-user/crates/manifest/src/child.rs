//! Seals a child run's manifest, and checks that it allows nothing that its parent's manifest does not.

use std::path::Path;

use agsh_base::home::Home;
use agsh_common::rights::Rights;
use agsh_host::Host;
use agsh_ipc::launch::Spawn;
use agsh_ipc::run::Tier;
use agsh_policy::error::Error;
use agsh_policy::evaluator::hits;
use agsh_policy::subset::{above_parent_error, cite_verb, find_counterexample, is_built_in_grant, without_trust_grant};
use agsh_policy::{
    Effect, Evaluator, Grant, HttpRule, Kind, List, RequestedRights, SealedManifest, Site, Source, denies_at_least,
    linked, links,
};

use crate::files::{Files, Request};
use crate::{seal, servers};

/// The maximum number of a child's rules that may depend on its parent's grants. Finding each such rule costs one
/// comparison of the two manifests.
const MAX_BORROWED: usize = 16;

/// Adds the inherited rules to `child`, and fails unless it is then a subset of `parent` widened by `grants`.
///
/// Rules of `child` that the parent has only through a grant are removed and returned, because they must expire when
/// that grant does.
pub(crate) fn fit(
    child: &mut SealedManifest,
    parent: &SealedManifest,
    grants: &[&Grant],
    home: &Home,
) -> Result<Option<RequestedRights>, Error> {
    child.take_repositories_of(parent)?;
    inherit(child, parent, home);
    let held = parent.widened(grants.iter().map(|grant| &grant.requested));
    servers::fit(child, parent)?;
    linked::keep_within(child, |path, rights| {
        hits(parent, path).iter().fold(Effect::default(), |sum, hit| sum | hit.effect).declared().contains(rights)
    });
    if let Some(engine) = child.for_engine() {
        let fitted = try_engine_then_parent(parent, |outer| {
            let mut engine = engine.clone();
            fit(&mut engine, outer, &[], home).map(|_| engine)
        });
        child.engine = Some(Box::new(fitted?));
    }
    if let Some(counterexample) = find_counterexample(&without_trust_grant(child), &held)? {
        return Err(above_parent_error(counterexample));
    }
    if grants.is_empty() {
        return Ok(None);
    }
    let mut borrowed = RequestedRights::default();
    // Each pass moves one rule, and the last only confirms that none is left.
    for _ in 0..=MAX_BORROWED {
        match find_counterexample(&without_trust_grant(child), parent)? {
            None => return Ok((borrowed != RequestedRights::default()).then_some(borrowed)),
            Some(counterexample) if move_rule(child, &counterexample.rule, &mut borrowed) => {}
            Some(counterexample) => return Err(above_parent_error(counterexample)),
        }
    }
    Err(Error::TooComplex { what: "rules that rest on grants", limit: MAX_BORROWED })
}

/// Tries `fits` on the manifest of the parent's engine, if it has one, and then on `parent` itself. A child's engine
/// may be a subset of either.
fn try_engine_then_parent<T>(
    parent: &SealedManifest,
    fits: impl Fn(&SealedManifest) -> Result<T, Error>,
) -> Result<T, Error> {
    if let Some(engine) = parent.for_engine()
        && let Ok(fitted) = fits(&engine)
    {
        return Ok(fitted);
    }
    fits(parent)
}

/// Checks that `child` is a subset of `parent` even with the deny rules of both removed. The Landlock tier needs this,
/// because it cannot enforce every deny.
pub(crate) fn check_without_denies(child: &SealedManifest, parent: &SealedManifest) -> Result<(), Error> {
    let undenied = |mut sealed: SealedManifest| {
        sealed.lists.retain(|list| list.kind.grants());
        sealed
    };
    if let Some(engine) = child.for_engine() {
        try_engine_then_parent(parent, |outer| check_without_denies(&engine, outer))?;
    }
    match find_counterexample(&undenied(without_trust_grant(child)), &undenied(parent.clone()))? {
        Some(counterexample) => Err(above_parent_error(counterexample)),
        None => Ok(()),
    }
}

/// Copies the parent's restrictions, built-in grants, model, limits and private directories to `child`.
fn inherit(child: &mut SealedManifest, parent: &SealedManifest, home: &Home) {
    // The parent may have been sealed by an agsh at another path, so the child takes the parent's built-in grants.
    child.lists.retain(|list| !is_built_in_grant(list));
    let is_inherited = |list: &&List| list.kind.restricts() || (is_built_in_grant(list) && list.kind != Kind::Read);
    for list in parent.lists.iter().filter(is_inherited) {
        if list.kind.grants() || !child.lists.iter().any(|held| denies_at_least(held, list)) {
            child.lists.push(list.clone());
        }
    }
    child.survey.inherit(parent);
    // The parent's come first and in their order, since a switch is shared with the parent by its position.
    child.programs.retain(|own| parent.programs.iter().all(|held| held.written() != own.written()));
    child.programs.splice(..0, parent.programs.iter().cloned());
    child.switches.retain(|own| parent.switches.iter().all(|held| held.written() != own.written()));
    child.switches.splice(..0, parent.switches.iter().cloned());
    // The origins of a secret can change, so no deny list names them. The child inherits those HTTP rules instead, with
    // no methods, so that they grant nothing.
    child.http.extend(parent.http.iter().filter(|rule| rule.site == Site::OfSecret).map(HttpRule::without_methods));
    if !child.http.is_empty() {
        child.lists.push(Host::trust_grant(home));
    }

    child.model = child.model.take().or_else(|| parent.model.clone());
    let mut limits = parent.limits.clone();
    limits.overlay(&child.limits);
    child.limits = limits;

    // A directory that is private in the parent is private in the child too, with the same paths mounted back in.
    let new: Vec<_> = parent.private.iter().filter(|dir| !child.private.contains(dir)).cloned().collect();
    child.kept.extend(parent.kept.iter().filter(|path| new.iter().any(|dir| path.starts_with(dir))).cloned());
    child.kept.sort();
    child.private.extend(new);
    child.private.sort();
}

/// Moves the rule with this citation from `child` to `requested`, and returns whether there was such a rule.
fn move_rule(child: &mut SealedManifest, citation: &str, requested: &mut RequestedRights) -> bool {
    let before = requested.clone();
    requested.verbs.extend(child.verbs.extract_if(.., |verb| cite_verb(verb) == citation));
    for rule in child.http.iter_mut().filter(|rule| rule.cite() == citation && !rule.written.methods.is_empty()) {
        requested.http.push(std::mem::replace(rule, rule.without_methods()));
    }
    for list in child.lists.iter_mut().filter(|list| list.kind.grants() && list.kind != Kind::Private) {
        let rules: Vec<_> = list.rules.extract_if(.., |rule| rule.cite(list.kind) == citation).collect();
        if !rules.is_empty() {
            requested.lists.push(List { rules, ..list.clone() });
        }
    }
    *requested != before
}

/// Seals the manifest of a child run and fits it to its parent. This must run as the run's user. The second result
/// holds the child's rules that depend on the parent's grants.
pub fn seal_child(
    spawn: Spawn,
    (parent, tier, grants): (&SealedManifest, Tier, &[Grant]),
    user_home: &Path,
    home: &Home,
) -> Result<(SealedManifest, Option<RequestedRights>), Error> {
    let held = Evaluator::new(parent.widened(grants.iter().map(|grant| &grant.requested)))?;
    // Sealing reads files in the workspace and the parent sees the result, so the parent must be allowed to read it.
    let workspace = links::real_path(&parent.workspace.join(&spawn.workspace))?;
    if workspace != parent.workspace && !held.decide_on_host(&workspace, Rights::READ).allowed {
        return Err(Error::Invalid(
            "a child's workspace must be a directory of the host's that its parent can read".into(),
        ));
    }
    let manifest = spawn.manifest.map(|(name, text)| Source::received(&name, &text)).transpose()?;
    let request = Request {
        manifest: manifest.as_ref(),
        roles: &spawn.roles,
        workspace: &workspace,
        tilde: &parent.home,
        user_home,
        chosen_by: &[],
    };
    let home = &Home { user_config: parent.survey.user_config.clone(), ..home.clone() };
    let files = Files { observing: parent.observing, ..Files::load(&request, home)? };
    let mut child = seal::seal_files(&request, files, home, Some(&held.sealed().verbs))?.0;
    if child.workspace != workspace {
        return Err(Error::Invalid("the child's workspace changed while it was being sealed".into()));
    }
    child.recording = parent.recording.max(spawn.recording);
    let borrowed = fit(&mut child, parent, &grants.iter().collect::<Vec<_>>(), home)?;
    if tier == Tier::Landlock {
        check_without_denies(&child, parent)?;
    }
    Ok((child, borrowed))
}
