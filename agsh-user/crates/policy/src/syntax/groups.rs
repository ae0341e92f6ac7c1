//! Guards: defaults that protect the user from a run, and that only `unguard` or an approval lifts.
//!
//! The groups are the files of `policies/guards`. This module has the rules that are the same for every run.
//! `agsh-manifest` adds those that depend on the files that exist at the start.

use std::path::Path;
use std::sync::OnceLock;

use agsh_base::hash;

use crate::error::Error;
use crate::model::pattern::{Places, Subject};
use crate::model::rules::{Author, Kind, List, Rule};
use crate::syntax::document::Body;
use crate::syntax::source::Source;

pub const GROUPS: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/guards.rs"));

/// These groups apply only to what the start finds.
pub const HISTORY: &str = "history";

pub const SECRETS: &str = "secrets";

pub const PROJECT_TOP: &str = "project_top";

pub const LAYOUT: &str = "layout";

pub const SUBMODULES: &str = "submodules";

/// This one applies everywhere, and again to each git directory that has an unusual name.
pub const GIT: &str = "git";

/// The directories that the scan leaves out, and in which the group [`PROJECT`] does not apply.
const DEPENDENCIES: &str = "dependencies";

const PROJECT: &str = "project";

/// Changes with the text of any group.
pub(crate) fn version() -> String {
    let texts: Vec<&[u8]> = GROUPS.iter().map(|(_, text)| text.as_bytes()).collect();
    hex::encode(&hash::sha256(&texts)[..8])
}

/// The lists of one group. Each start asks for them, so the files are parsed once.
pub fn group(name: &str, places: &Places, author: Author) -> Result<Vec<List>, Error> {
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

/// Where other people's code is unpacked, apart from any such place that the workspace itself is in.
pub fn dependencies(places: &Places) -> Result<Vec<Rule>, Error> {
    let workspace = Subject::path(places.workspace);
    let mut rules: Vec<Rule> =
        group(DEPENDENCIES, places, Author::Guard)?.into_iter().flat_map(|list| list.rules).collect();
    for rule in &mut rules {
        rule.text.insert(0, '!');
        rule.patterns.retain(|pattern| !pattern.compare(&workspace).covered);
    }
    Ok(rules)
}

/// The guards that depend on no file. The enforcer adds any that a caller left out.
pub fn lists(workspace: &Path, home: &Path) -> Result<Vec<List>, Error> {
    let git_dir = workspace.join(".git");
    let places = Places { workspace, home, git_dir: Some(&git_dir) };
    let mut lists = Vec::new();
    for (name, _) in
        GROUPS.iter().filter(|(name, _)| ![HISTORY, SECRETS, LAYOUT, SUBMODULES, DEPENDENCIES].contains(name))
    {
        for mut list in group(name, &places, Author::Guard)? {
            if *name == PROJECT {
                list.carve_outs.extend(dependencies(&places)?);
            }
            // The patterns for every `*.git` cover it.
            for rule in list.rules.iter_mut().chain(&mut list.carve_outs) {
                rule.patterns.retain(|pattern| !pattern.starts_with(&git_dir));
            }
            // Some people keep their work trees inside the git directory.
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
