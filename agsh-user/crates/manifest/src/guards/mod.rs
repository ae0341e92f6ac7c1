//! Guards: defaults that protect the user from a run, and that only `unguard` or an approval lifts.
//!
//! The groups are the files of `policies/guards`. Most are the same rules for every run. The rest of this module adds
//! what depends on the files that are there at the start.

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
    Author, Effect, Hit, Kind, Links, List, Pattern, Places, Repository, Rule, SECRETS, SealedManifest, Subject, Survey,
};

use crate::guards::builder::GuardBuilder;
use crate::guards::scan::Scan;
use crate::guards::survey::complete_survey;

/// Refuses a workspace that would put a whole home under the rules for a project.
pub(super) fn check_workspace(
    declared: &[List],
    workspace: &Path,
    homes: &[&Path],
    links: &mut Links,
) -> Result<(), Error> {
    let mut homes = homes.iter().filter_map(|home| Some(links.way(home)?.0));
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

/// Hides `path`, which does not exist, as a start would if it were a secret file.
pub fn hide_if_secret(sealed: &mut SealedManifest, path: &Path) -> Result<(), Error> {
    let places = Places { workspace: &sealed.workspace, home: &sealed.home, git_dir: None };
    let (lists, skipped) = (group(SECRETS, &places, Author::Found)?, dependencies(&places)?);
    for mut list in lists.into_iter().filter(|list| list.kind == Kind::Secret) {
        list.carve_outs.extend(skipped.clone());
        let subject = Subject::path(path);
        let rule = list.rules.iter().find(|rule| rule.patterns.iter().any(|pattern| pattern.compare(&subject).exact));
        if let Some(rule) = rule.filter(|_| !list.carves_out(&subject)) {
            let rule = Rule { patterns: vec![Pattern::literal(path)], ..rule.clone() };
            sealed.lists.push(List::new(Kind::Deny, Author::Found, vec![rule]));
        }
    }
    Ok(())
}

/// Gives a stored manifest today's guards, for the files that are there now.
pub fn renew_guards(sealed: &mut SealedManifest) -> Result<(), Error> {
    // The first release had its guards in the floor and in the role `git`. The enforcer adds today's floor.
    let is_shipped =
        |rule: &Rule| ["policies/host.toml:", "policies/git.toml:"].iter().any(|file| rule.origin.starts_with(file));
    sealed
        .lists
        .retain(|list| !(list.author.is_guard() || (list.kind.restricts() && list.rules.iter().any(is_shipped))));
    sealed.narrow_stored_repository_rules()?;
    let (home, mut links) = (sealed.home.clone(), Links::default());
    check_workspace(&sealed.lists, &sealed.workspace, &[&home], &mut links)?;
    let repository = repository::around(&sealed.workspace, &[&home]);
    add(sealed, &home, repository, &mut links)?;
    sealed.engine.iter_mut().try_for_each(|engine| renew_guards(engine))
}

/// Adds every guard to a manifest that has all its own rules. `repository` is the one that the workspace is in.
pub(super) fn add(
    sealed: &mut SealedManifest,
    user_home: &Path,
    repository: Option<Repository>,
    links: &mut Links,
) -> Result<(), Error> {
    for home in [sealed.home.clone(), user_home.into()] {
        for list in lists(&sealed.workspace, &home)? {
            if !sealed.lists.contains(&list) {
                sealed.lists.push(list);
            }
        }
    }
    let (workspace, home) = (sealed.workspace.clone(), sealed.home.clone());
    let git_dir = workspace.join(".git");
    let places = Places { workspace: &workspace, home: &home, git_dir: Some(&git_dir) };
    let secret_names = group(SECRETS, &places, Author::Found)?;
    let mut scan = Scan::of(sealed, &secret_names, &dependencies(&places)?);
    links.warnings.extend(scan.warning());
    sealed.survey = Survey::default();

    let mut builder = GuardBuilder::new(sealed, links);
    let repositories = repositories::guard(&mut builder, repository, &scan, &places)?;
    builder.guard_nested_work_trees(&repositories, &mut scan, &places)?;
    let settings = git_settings::guard(&mut builder, &repositories)?;
    link_targets::guard(&mut builder, &scan);
    builder.forbid_removal(&scan);
    secrets::hide(&mut builder, secret_names, &scan, &settings.files, &repositories);
    builder.apply();
    sealed.survey.remotes = settings.remotes;
    // What the manifest only keeps from being written, git can still add.
    let is_unaddable = |path: &&PathBuf| {
        let blocks_git_add = |hit: &Hit| {
            hit.list.kind == Kind::Deny || (hit.list.author != Author::Manifest && hit.list.kind.restricts())
        };
        hits(sealed, &Subject::path(path)).iter().any(|hit| blocks_git_add(hit) && !hit.effect.is_on_the_way())
    };
    let hidden = sealed.survey.stand_ins.iter().map(|stand_in| &stand_in.path);
    let unaddable: Vec<PathBuf> =
        scan.restricted.iter().chain(&scan.secrets).chain(hidden).filter(is_unaddable).cloned().collect();
    complete_survey(&mut sealed.survey, &workspace, scan, &unaddable, repositories, &settings.ignored);
    sealed.reach_repositories(settings.urls.iter().map(String::as_str))
}
