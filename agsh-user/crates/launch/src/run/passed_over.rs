//! Tells the user when a run takes another program than the first of that name in their `PATH`, because it may not
//! execute that one.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use agsh_base::output::print_error;
use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_ipc::run::Tier;
use agsh_policy::{Evaluator, SealedManifest};

use crate::run::work::Work;

/// The most programs that are looked at, in all directories that the run lacks.
const MAX_PROGRAMS: usize = 4096;
const MAX_NAMED: usize = 3;

struct Replacement {
    name: OsString,
    /// The user's program.
    first: PathBuf,
    /// The real path of the run's.
    taken: PathBuf,
}

#[derive(Default)]
pub struct PassedOver(Vec<Replacement>);

impl PassedOver {
    pub(crate) fn find(sealed: &SealedManifest, runs_path: &OsStr) -> Self {
        // The manifest's own PATH is the user's choice.
        if sealed.env_set.contains_key("PATH") {
            return Self::default();
        }
        let users: Vec<_> = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect();
        let runs: Vec<_> = std::env::split_paths(runs_path).collect();
        let lacked = users.iter().filter(|directory| directory.is_absolute() && !runs.contains(directory));
        let names: BTreeSet<_> = lacked
            .flat_map(std::fs::read_dir)
            .flatten()
            .flatten()
            .take(MAX_PROGRAMS)
            .map(|entry| entry.file_name())
            .collect();
        let replacement = |name: OsString| {
            let first_in =
                |path: &[PathBuf]| path.iter().map(|directory| directory.join(&name)).find(|file| file.is_file());
            let taken = first_in(&runs)?.canonicalize().ok()?;
            let first = first_in(&users).filter(|first| first.canonicalize().is_ok_and(|real| real != taken))?;
            Some(Replacement { name, first, taken })
        };
        let mut replacements: Vec<_> = names.into_iter().filter_map(replacement).collect();
        if !replacements.is_empty()
            && let Ok(evaluator) = Evaluator::in_force(sealed.clone())
        {
            replacements.retain(|it| evaluator.decide_on_host(&it.taken, Rights::EXEC).allowed);
        }
        Self(replacements)
    }

    /// Warns about the run's own command. In the Landlock tier it warns about all programs, since no event will tell
    /// which of them ran.
    pub(crate) fn warn_at_start(&mut self, work: &Work, tier: Tier) {
        let is_command = |it: &Replacement| matches!(work, Work::Command(argv) if argv.first() == Some(&it.name));
        let mut named: Vec<_> = self.0.extract_if(.., |it| tier == Tier::Landlock || is_command(it)).collect();
        named.sort_by_key(|it| !is_command(it));
        if let Some(line) = describe("has", &named.iter().collect::<Vec<_>>()) {
            print_error(&format!("warning: {line}"));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns a line about those of the `executed` programs that took the place of another.
    pub fn notice(&self, executed: &BTreeSet<String>) -> Option<String> {
        describe("took", &self.0.iter().filter(|it| executed.contains(&text::from_path(&it.taken))).collect::<Vec<_>>())
    }
}

fn describe(verb: &str, replacements: &[&Replacement]) -> Option<String> {
    let (first, others) = replacements.split_first()?;
    let mut names: Vec<_> = others.iter().take(MAX_NAMED).map(|it| text::from_os(&it.name)).collect();
    if others.len() > MAX_NAMED {
        names.push(format!("{} more", others.len() - MAX_NAMED));
    }
    let likewise = if names.is_empty() { String::new() } else { format!(" (likewise {})", names.join(", ")) };
    Some(format!(
        "the run {verb} {} in place of {}, which it may not execute{likewise}; the role `toolchains` allows that",
        first.taken.display(),
        first.first.display()
    ))
}
