//! Guards are default rules that protect the user from a run. Only `unguard` or an approval lifts them.
//!
//! The rules come in groups, one for each file in `policies/guards`. Most are the same for every run. This module adds
//! those to a manifest, along with the rules that depend on which files exist when the run starts.

mod builder;
mod files;
mod git_settings;
mod link_targets;
mod name_filter;
pub mod redact;
mod repositories;
mod scan;
mod secrets;
mod survey;

use std::path::{Path, PathBuf};

use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_git::repository;
use agsh_policy::error::Error;
use agsh_policy::evaluator::hits;
use agsh_policy::groups::{dependencies, group, lists};
use agsh_policy::{
    Author, Effect, Hit, Kind, Links, List, PathVariables, Pattern, Repository, Rule, SECRETS, SealedManifest, Subject,
    Survey,
};

use crate::guards::builder::GuardBuilder;
use crate::guards::scan::Scan;
use crate::guards::survey::complete_survey;

/// Fails if the workspace is or contains a home directory, since a role's grant of `${workspace}` would then expose all
/// of the user's files. A manifest can allow this by granting that directory by an absolute path or by `~`.
pub(super) fn check_workspace(
    declared: &[List],
    workspace: &Path,
    homes: &[&Path],
    links: &mut Links,
) -> Result<(), Error> {
    let mut homes = homes.iter().filter_map(|home| Some(links.resolve_path(home)?.0));
    let Some(home) = homes.find(|home| home.starts_with(workspace)) else { return Ok(()) };
    let named = Pattern::literal(workspace);
    for list in declared.iter().filter(|list| matches!(list.kind, Kind::Read | Kind::Write | Kind::Exec)) {
        let is_explicit = |other: &List| {
            let rules = other.rules.iter().filter(|rule| rule.text.starts_with(['/', '~']));
            Effect::of(other.kind).granted.contains(Effect::of(list.kind).granted & (Rights::READ | Rights::WRITE))
                && rules.flat_map(|rule| &rule.patterns).any(|pattern| *pattern == named)
        };
        if list.patterns().any(|pattern| *pattern == named) && !declared.iter().any(is_explicit) {
            let key = if list.kind == Kind::Write { "fs.write" } else { "fs.read" };
            let (relation, name) =
                if home == workspace { ("is", "~".into()) } else { ("contains", text::from_os(workspace)) };
            return Err(Error::Invalid(format!(
                "the workspace {} {relation} the home directory, so the run would get all of your files. Start in a \
                 project's directory or pass --workspace DIR. If you mean it, say so in a manifest: {key} = [\"{name}\"]",
                text::from_os(workspace)
            )));
        }
    }
    Ok(())
}

/// Denies `path` if its name is that of a secret file. `path` does not exist, so this shows what a run would be allowed
/// if the file existed when the run started.
pub fn hide_if_secret(sealed: &mut SealedManifest, path: &Path) -> Result<(), Error> {
    let places = PathVariables { workspace: &sealed.workspace, home: &sealed.home, git_dir: None };
    let lists = group(SECRETS, &places, Author::Found)?;
    let skipped = dependencies(&places)?;
    for mut list in lists.into_iter().filter(|list| list.kind == Kind::Secret) {
        list.carve_outs.extend(skipped.clone());
        let subject = Subject::path(path);
        let rule = list.rules.iter().find(|rule| rule.patterns.iter().any(|pattern| pattern.compare(&subject).exact));
        if let Some(rule) = rule
            && !list.carves_out(&subject)
        {
            let rule = Rule { patterns: vec![Pattern::literal(path)], ..rule.clone() };
            sealed.lists.push(List::new(Kind::Deny, Author::Found, vec![rule]));
        }
    }
    Ok(())
}

/// Replaces the guards of a stored manifest with those of this version of agsh, for the files that currently exist.
pub fn renew_guards(sealed: &mut SealedManifest) -> Result<(), Error> {
    // Manifests stored by the first release have their guards in the floor and in the role `git`, so those lists are
    // removed too. The enforcer adds the current floor.
    let is_shipped =
        |rule: &Rule| ["policies/host.toml:", "policies/git.toml:"].iter().any(|file| rule.origin.starts_with(file));
    sealed
        .lists
        .retain(|list| !(list.author.is_guard() || (list.kind.restricts() && list.rules.iter().any(is_shipped))));
    sealed.narrow_stored_repository_rules()?;
    let home = sealed.home.clone();
    let mut links = Links::default();
    check_workspace(&sealed.lists, &sealed.workspace, &[&home], &mut links)?;
    let repository = repository::discover(&sealed.workspace, &[&home]);
    add(sealed, &home, repository, &mut links)?;
    for other in sealed.engine.as_deref_mut().into_iter().chain(sealed.server_rights.values_mut()) {
        other.observing = sealed.observing;
        renew_guards(other)?;
    }
    Ok(())
}

/// Adds all guards to a manifest whose own rules are complete. `repository` is the one that contains the workspace.
pub(super) fn add(
    sealed: &mut SealedManifest,
    user_home: &Path,
    repository: Option<Repository>,
    links: &mut Links,
) -> Result<(), Error> {
    let other_home = (user_home != sealed.home).then(|| user_home.into());
    for home in [sealed.home.clone()].into_iter().chain(other_home) {
        for list in lists(&sealed.workspace, &home)? {
            if !sealed.lists.contains(&list) {
                sealed.lists.push(list);
            }
        }
    }
    let workspace = sealed.workspace.clone();
    let home = sealed.home.clone();
    let git_dir = workspace.join(".git");
    let places = PathVariables { workspace: &workspace, home: &home, git_dir: Some(&git_dir) };
    let secret_names = group(SECRETS, &places, Author::Found)?;
    let in_force = sealed.observing.map(|_| sealed.in_force());
    let mut scan = Scan::of(in_force.as_ref().unwrap_or(sealed), &secret_names, &dependencies(&places)?);
    links.warnings.extend(scan.warning());
    sealed.survey = Survey { user_config: sealed.survey.user_config.take(), ..Survey::default() };

    let mut builder = GuardBuilder::new(sealed, links);
    let repositories = repositories::guard(&mut builder, repository, &scan, &places)?;
    builder.guard_nested_work_trees(&repositories, &mut scan, &places)?;
    let settings = git_settings::guard(&mut builder, &repositories)?;
    link_targets::guard(&mut builder, &scan);
    builder.forbid_removal(&scan);
    secrets::hide(&mut builder, secret_names, &scan, &settings.files, &repositories);
    builder.apply();
    sealed.survey.remotes = settings.remotes;
    // git must ignore the files that are denied or guarded. It can still add a file that only the manifest makes
    // read-only.
    let is_unaddable = |path: &&PathBuf| {
        let blocks_git_add = |hit: &Hit| {
            hit.list.kind == Kind::Deny || (hit.list.author != Author::Manifest && hit.list.kind.restricts())
        };
        hits(sealed, &Subject::path(path)).iter().any(|hit| blocks_git_add(hit) && !hit.effect.is_protected_ancestor())
    };
    let hidden = sealed.survey.stand_ins.iter().map(|stand_in| &stand_in.path);
    let unaddable: Vec<PathBuf> =
        scan.restricted.iter().chain(&scan.secrets).chain(hidden).filter(is_unaddable).cloned().collect();
    complete_survey(&mut sealed.survey, &workspace, scan, &unaddable, repositories, &settings.ignored);
    sealed.allow_repositories(settings.urls.iter().map(String::as_str))
}
