//! Learns a manifest from a run: the narrowest one that allows what the run did and is still short enough to read.

mod carry_over;
mod draft;
mod learner;
mod network;
mod paths;
mod tables;
#[cfg(test)]
mod tests;
mod unused;

use agsh_base::home::Home;
use agsh_base::text;
use agsh_manifest::seal::seal;
use agsh_manifest::{AccessQuery, Request, query};
use agsh_policy::error::Error;
use agsh_policy::{Author, Evaluator, Kind, SealedManifest, Source, glob, subset};
use serde::Serialize;

use crate::learn::draft::Draft;
use crate::learn::learner::{Learner, has_rule};
use crate::trace::Trace;

#[derive(Serialize)]
pub struct Learned {
    pub manifest: String,
    /// The grants of the run's own manifest that it never used.
    pub unused: Vec<String>,
    /// The accesses that the run made and that the new manifest would nevertheless deny.
    pub missing: Vec<String>,
    pub warnings: Vec<String>,
}

/// Learns a manifest from `trace` and the run's `original` manifest. `title` becomes the comment on the first line.
/// This reads the file system, to distinguish directories from files.
pub fn learn(trace: &Trace, original: &SealedManifest, home: &Home, title: &str) -> Result<Learned, Error> {
    let seal_here = |manifest: Option<&Source>, roles: &[String]| {
        let workspace = &*original.workspace;
        let tilde = &*original.home;
        Evaluator::new(seal(&Request { manifest, roles, workspace, tilde, user_home: tilde, chosen_by: &[] }, home)?.0)
    };
    let mut roles = Vec::new();
    // The role `git` is relevant if the run used the workspace or read git's config.
    let is_for_git = |query: &AccessQuery| match query {
        AccessQuery::Path(path, _) => path.starts_with(&original.workspace) || path.ends_with(".gitconfig"),
        _ => false,
    };
    for (role, is_wanted) in [("base", true), ("git", trace.allowed.iter().any(is_for_git))] {
        if is_wanted && has_rules_of(original, seal_here(None, &[role.into()])?.sealed()) {
            roles.push(role.to_owned());
        }
    }
    let learner = Learner { trace, original: Evaluator::new(original.clone())?, baseline: seal_here(None, &roles)? };
    let mut draft = Draft::default();
    for role in &roles {
        draft.add("extends", role);
    }
    // `verbs` is written even if it is empty. Without the key, a run gets every verb that its grants make useful.
    draft.lists.insert("verbs", Vec::new());
    for query in &trace.allowed {
        match query {
            AccessQuery::Verb(verb) => draft.add("verbs", verb),
            AccessQuery::Abstract(name) => draft.add(Kind::Unix.key(), &format!("@{}", glob::escape(name.as_bytes()))),
            _ => {}
        }
    }
    learner.add_paths(&mut draft, roles.iter().any(|role| role == "git"));
    learner.add_network(&mut draft);
    learner.carry_over(&mut draft);
    learner.add_tables(&mut draft);
    let left_out = std::mem::take(&mut draft.left_out);
    let by_hand = left_out.iter().map(|key| format!("the log has no value of {key}; copy it by hand"));
    let manifest = format!("# {}\n{}", text::printable(title), draft.write());

    let evaluator = seal_here(Some(&Source::received("the new manifest", &manifest)?), &[])?;
    let is_missing =
        |query: &&AccessQuery| !query::decide(&evaluator, query, original).is_ok_and(|decision| decision.allowed);
    let widening = match subset::find_counterexample(evaluator.sealed(), original) {
        Ok(widening) => {
            widening.map(|it| format!("{} allows {}, which the run's own manifest did not", it.rule, it.example))
        }
        Err(error) => Some(format!("cannot tell whether it allows more than the run's own manifest: {error}")),
    };
    Ok(Learned {
        missing: trace.allowed.iter().filter(is_missing).map(ToString::to_string).collect(),
        unused: learner.unused(),
        warnings: widening.into_iter().chain(by_hand).collect(),
        manifest,
    })
}

/// Returns whether `original` already has every path rule of `role`, so that extending the role grants nothing new.
fn has_rules_of(original: &SealedManifest, role: &SealedManifest) -> bool {
    let mut lists = role.lists.iter().filter(|list| list.author == Author::Manifest);
    lists.all(|list| list.patterns().all(|pattern| has_rule(original, list.kind, pattern)))
}
