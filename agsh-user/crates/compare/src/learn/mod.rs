//! Writes the least manifest that a run needed, and that a person can still read.

pub(crate) mod carried;
pub(crate) mod network;
pub(crate) mod paths;
#[cfg(test)]
mod tests;
pub(crate) mod unused;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write as _;
use std::path::PathBuf;

use agsh_base::home::Home;
use agsh_base::text;
use agsh_manifest::seal::{Request, seal};
use agsh_manifest::{AccessQuery, query};
use agsh_policy::decision::quote;
use agsh_policy::error::Error;
use agsh_policy::{Author, Evaluator, Kind, Pattern, SealedManifest, Source, glob, subset};
use serde::Serialize;

/// A list that fits in this many columns is written on one line.
const LINE: usize = 100;

/// What a run did, as far as a manifest has a say in it.
#[derive(Default)]
pub struct Trace {
    pub allowed: BTreeSet<AccessQuery>,
    /// The denials that a role marked as harmless.
    pub quiet: BTreeSet<AccessQuery>,
    /// The names that it made, and those that it removed or moved away.
    pub created: BTreeSet<PathBuf>,
    pub gone: BTreeSet<PathBuf>,
    /// From where to where.
    pub moves: Vec<(PathBuf, PathBuf)>,
    /// The rule that let each request pass, as its event cites it.
    pub http_rules: BTreeMap<AccessQuery, String>,
}

#[derive(Serialize)]
pub struct Learned {
    pub manifest: String,
    /// The grants of the run's own manifest that it never used.
    pub unused: Vec<String>,
    /// What the run did and the new manifest would deny after all.
    pub missing: Vec<String>,
    pub warnings: Vec<String>,
}

/// A manifest in the making.
#[derive(Default)]
struct Draft {
    /// Each entry as TOML, with a comment if it has one.
    lists: BTreeMap<&'static str, Vec<(String, Option<&'static str>)>>,
    /// The other keys, each with its value as TOML.
    values: BTreeMap<String, String>,
    /// The keys whose values the log does not have.
    left_out: Vec<String>,
}

impl Draft {
    fn add(&mut self, key: &'static str, entry: &str) {
        self.add_toml(key, quote(entry), None);
    }

    fn add_toml(&mut self, key: &'static str, entry: String, comment: Option<&'static str>) {
        let list = self.lists.entry(key).or_default();
        if list.iter().all(|(known, _)| *known != entry) {
            list.push((entry, comment));
        }
    }

    fn write(mut self) -> String {
        let mut values = std::mem::take(&mut self.values);
        for (key, entries) in self.lists {
            let short = entries.iter().map(|(entry, _)| entry.as_str()).collect::<Vec<_>>().join(", ");
            let mut long = String::from("\n");
            for (entry, comment) in &entries {
                let _ = writeln!(
                    long,
                    "    {entry},{}",
                    comment.map(|comment| format!(" # {comment}")).unwrap_or_default()
                );
            }
            let is_short = short.len() <= LINE && entries.iter().all(|(_, comment)| comment.is_none());
            values.insert(key.into(), format!("[{}]", if is_short { short } else { long }));
        }
        let tables = ["", "fs", "exec", "net", "env", "messages", "limits", "budget", "quiet"];
        let mut values: Vec<_> =
            values.iter().map(|(key, value)| (key.split_once('.').unwrap_or(("", key)), value)).collect();
        values.sort_by_key(|((table, key), _)| {
            (tables.iter().position(|known| known == table).unwrap_or(tables.len()), *table, key.starts_with("deny"))
        });
        let (mut text, mut open) = (String::from("version = 1\n"), "");
        for ((table, key), value) in values {
            if std::mem::replace(&mut open, table) != table {
                let _ = writeln!(text, "\n[{table}]");
            }
            let _ = writeln!(text, "{key} = {value}");
        }
        text
    }
}

struct Teacher<'a> {
    trace: &'a Trace,
    /// The run's own manifest.
    own: Evaluator,
    /// What the roles of the new one give, with agsh's own rules.
    given: Evaluator,
}

/// `title` becomes the first line's comment. It looks at the file system, to tell directories from files.
pub fn learn(trace: &Trace, own: &SealedManifest, home: &Home, title: &str) -> Result<Learned, Error> {
    let seal_here = |manifest: Option<&Source>, roles: &[String]| {
        let (workspace, tilde) = (&*own.workspace, &*own.home);
        Evaluator::new(seal(&Request { manifest, roles, workspace, tilde, user_home: tilde, chosen_by: &[] }, home)?.0)
    };
    let mut roles = Vec::new();
    // Besides what git reads, its role guards what git would run later from any place that is written.
    let is_for_git = |want: &AccessQuery| matches!(want, AccessQuery::Path(path, _) if path.starts_with(&own.workspace) || path.ends_with(".gitconfig"));
    for (role, is_wanted) in [("base", true), ("git", trace.allowed.iter().any(is_for_git))] {
        if is_wanted && has_rules_of(own, seal_here(None, &[role.into()])?.sealed()) {
            roles.push(role.to_owned());
        }
    }
    let teacher = Teacher { trace, own: Evaluator::new(own.clone())?, given: seal_here(None, &roles)? };
    let mut draft = Draft::default();
    for role in &roles {
        draft.add("extends", role);
    }
    // Without the key, the run would get every verb that its grants make useful.
    draft.lists.insert("verbs", Vec::new());
    for want in &trace.allowed {
        match want {
            AccessQuery::Verb(verb) => draft.add("verbs", verb),
            AccessQuery::Abstract(name) => draft.add(Kind::Unix.key(), &format!("@{}", glob::escape(name.as_bytes()))),
            _ => {}
        }
    }
    teacher.add_paths(&mut draft, roles.iter().any(|role| role == "git"));
    teacher.add_network(&mut draft);
    teacher.carry_over(&mut draft);
    let left_out = std::mem::take(&mut draft.left_out);
    let by_hand = left_out.iter().map(|key| format!("the log has no value of {key}; copy it by hand"));
    let manifest = format!("# {}\n{}", text::printable(title), draft.write());

    let learned = seal_here(Some(&Source::received("the new manifest", &manifest)?), &[])?;
    let is_missing = |want: &&AccessQuery| !query::decide(&learned, want, own).is_ok_and(|decision| decision.allowed);
    let excess = match subset::find_counterexample(learned.sealed(), own) {
        Ok(excess) => {
            excess.map(|it| format!("{} allows {}, which the run's own manifest did not", it.rule, it.example))
        }
        Err(error) => Some(format!("cannot tell whether it allows more than the run's own manifest: {error}")),
    };
    Ok(Learned {
        missing: trace.allowed.iter().filter(is_missing).map(ToString::to_string).collect(),
        unused: teacher.unused(),
        warnings: excess.into_iter().chain(by_hand).collect(),
        manifest,
    })
}

fn has_rule(sealed: &SealedManifest, kind: Kind, pattern: &Pattern) -> bool {
    sealed.lists.iter().any(|list| list.kind == kind && list.patterns().any(|own| own == pattern))
}

/// Whether `own` had all that `role` says of paths, so that extending it adds nothing new.
fn has_rules_of(own: &SealedManifest, role: &SealedManifest) -> bool {
    let mut lists = role.lists.iter().filter(|list| list.author == Author::Manifest);
    lists.all(|list| list.patterns().all(|pattern| has_rule(own, list.kind, pattern)))
}

impl Teacher<'_> {
    fn own(&self) -> &SealedManifest {
        self.own.sealed()
    }

    /// A pattern as a person would write it.
    fn spell(&self, pattern: &Pattern) -> String {
        let text = pattern.to_string();
        for (variable, root) in [("${workspace}", &self.own().workspace), ("~", &self.own().home)] {
            let rest = text.strip_prefix(&Pattern::literal(root).to_string());
            if let Some(rest) =
                rest.filter(|rest| root.parent().is_some() && (rest.is_empty() || rest.starts_with('/')))
            {
                return format!("{variable}{rest}");
            }
        }
        text
    }
}
