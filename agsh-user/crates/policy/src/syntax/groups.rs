//! Guards: defaults that protect the user from a run, and that only `unguard` or an approval lifts.
//!
//! The groups are the files of `policies/guards`. This module has the rules that are the same for every run.
//! `agsh-manifest` adds those that depend on the files that exist at the start.

use std::path::Path;
use std::sync::OnceLock;

use agsh_base::hash;
use agsh_patterns::pattern::{PathVariables, Subject};

use crate::error::Error;
use crate::model::rules::{Author, Kind, List, Rule};
use crate::syntax::document::Body;
use crate::syntax::source::Source;

/// The name and text of each file in `policies/guards`.
pub const GROUPS: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/guards.rs"));

/// This group and `SECRETS`, `LAYOUT` and `SUBMODULES` apply only to the files that sealing finds.
pub const HISTORY: &str = "history";

pub const SECRETS: &str = "secrets";

pub const PROJECT_TOP: &str = "project_top";

pub const LAYOUT: &str = "layout";

pub const SUBMODULES: &str = "submodules";

/// This group applies everywhere, and is applied again to each git directory that has an unusual name.
pub const GIT: &str = "git";

/// The group of directories that the workspace scan skips, and in which the group [`PROJECT`] does not apply.
const DEPENDENCIES: &str = "dependencies";

const PROJECT: &str = "project";

/// Returns a short hash of the text of all groups.
pub(crate) fn version() -> String {
    let texts: Vec<&[u8]> = GROUPS.iter().map(|(_, text)| text.as_bytes()).collect();
    hex::encode(&hash::sha256(&texts)[..8])
}

/// Returns the lists of one group. Every start needs them, so the files are parsed only once per process.
pub fn group(name: &str, places: &PathVariables, author: Author) -> Result<Vec<List>, Error> {
    static PARSED: OnceLock<Result<Vec<(Source, Body)>, String>> = OnceLock::new();
    let parse = |(name, text): &(&str, &str)| {
        let source = Source::new(format!("policies/guards/{name}.toml"), text);
        source.guards().map(|body| (source, body)).map_err(|error| error.to_string())
    };
    let parsed =
        PARSED.get_or_init(|| GROUPS.iter().map(parse).collect()).as_ref().map_err(|it| Error::InFile(it.clone()))?;
    let found = GROUPS.iter().zip(parsed).find(|((known, _), _)| *known == name);
    let (_, (source, body)) = found.ok_or_else(|| Error::Invalid(format!("there is no group of guards `{name}`")))?;
    List::all_in(source, body, author, places)
}

/// Returns carve-outs for the directories in which dependencies are unpacked, except any that contains the workspace.
pub fn dependencies(places: &PathVariables) -> Result<Vec<Rule>, Error> {
    let workspace = Subject::path(places.workspace);
    let mut rules: Vec<Rule> =
        group(DEPENDENCIES, places, Author::Guard)?.into_iter().flat_map(|list| list.rules).collect();
    for rule in &mut rules {
        rule.text.insert(0, '!');
        rule.patterns.retain(|pattern| !pattern.compare(&workspace).covered);
    }
    Ok(rules)
}

/// Returns the guards that do not depend on which files exist. The enforcer adds any that a caller left out.
pub fn lists(workspace: &Path, home: &Path) -> Result<Vec<List>, Error> {
    let git_dir = workspace.join(".git");
    let places = PathVariables { workspace, home, git_dir: Some(&git_dir) };
    let mut lists = Vec::new();
    for (name, _) in
        GROUPS.iter().filter(|(name, _)| ![HISTORY, SECRETS, LAYOUT, SUBMODULES, DEPENDENCIES].contains(name))
    {
        for mut list in group(name, &places, Author::Guard)? {
            if *name == PROJECT {
                list.carve_outs.extend(dependencies(&places)?);
            }
            // The patterns for every `*.git` directory already cover the workspace's own.
            for rule in list.rules.iter_mut().chain(&mut list.carve_outs) {
                rule.patterns.retain(|pattern| !pattern.starts_with(&git_dir));
            }
            // Some people keep their work trees inside the git directory, and must still be able to create symlinks
            // there.
            if list.kind == Kind::NoLinks
                && list.patterns().any(|pattern| pattern.compare(&Subject::path(workspace)).covered)
            {
                list.carve_outs.push(Rule::built_in(workspace, "the workspace"));
            }
            lists.push(list);
        }
    }
    Ok(lists)
}
