//! Writes the least manifest that a run needed, and that a person can still read.

pub(crate) mod carry_over;
mod draft;
mod learner;
mod network;
mod paths;
#[cfg(test)]
mod tests;
mod unused;

use agsh_base::home::Home;
use agsh_base::text;
use agsh_manifest::seal::{Request, seal};
use agsh_manifest::{AccessQuery, query};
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
    /// What the run did and the new manifest would deny after all.
    pub missing: Vec<String>,
    pub warnings: Vec<String>,
}

/// `title` becomes the first line's comment. It looks at the file system, to tell directories from files.
pub fn learn(trace: &Trace, original: &SealedManifest, home: &Home, title: &str) -> Result<Learned, Error> {
    let seal_here = |manifest: Option<&Source>, roles: &[String]| {
        let (workspace, tilde) = (&*original.workspace, &*original.home);
        Evaluator::new(seal(&Request { manifest, roles, workspace, tilde, user_home: tilde, chosen_by: &[] }, home)?.0)
    };
    let mut roles = Vec::new();
    // Besides what git reads, its role guards what git would run later from any place that is written.
    let is_for_git = |query: &AccessQuery| matches!(query, AccessQuery::Path(path, _) if path.starts_with(&original.workspace) || path.ends_with(".gitconfig"));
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
    // Without the key, the run would get every verb that its grants make useful.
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
    let left_out = std::mem::take(&mut draft.left_out);
    let by_hand = left_out.iter().map(|key| format!("the log has no value of {key}; copy it by hand"));
    let manifest = format!("# {}\n{}", text::printable(title), draft.write());

    let learned = seal_here(Some(&Source::received("the new manifest", &manifest)?), &[])?;
    let is_missing =
        |query: &&AccessQuery| !query::decide(&learned, query, original).is_ok_and(|decision| decision.allowed);
    let widening = match subset::find_counterexample(learned.sealed(), original) {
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

/// Whether `original` had all that `role` says of paths, so that extending it adds nothing new.
fn has_rules_of(original: &SealedManifest, role: &SealedManifest) -> bool {
    let mut lists = role.lists.iter().filter(|list| list.author == Author::Manifest);
    lists.all(|list| list.patterns().all(|pattern| has_rule(original, list.kind, pattern)))
}
