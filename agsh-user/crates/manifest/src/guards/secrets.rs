//! Hides the secret files that are there at the start, each behind a stand-in that programs can read.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use agsh_common::rights::Rights;
use agsh_git::files::read_small;
use agsh_git::command::Git;
use agsh_git::objects::{Object, Objects, is_blob};
use agsh_policy::validate::check_path;
use agsh_policy::{Author, Kind, List, MAX_STAND_IN_BYTES, MAX_STAND_INS, Pattern, Repository, Rule, StandIn, Subject};

use crate::guards::builder::{GuardBuilder, guard_rule};
use crate::guards::redact::without_credentials;
use crate::guards::scan::Scan;

/// To a loader this is a file with no settings.
const PLACEHOLDER: &[u8] = b"# agsh hides this file from the run. To read it, name it in the manifest's `unguard`.\n";

/// `names` are the lists of the group, and `settings` are git's files.
pub(crate) fn hide(
    builder: &mut GuardBuilder,
    names: Vec<List>,
    scan: &Scan,
    settings: &[PathBuf],
    repositories: &[Repository],
) {
    builder.apply();
    let mut index = GitIndex { repositories, open: None };
    let mut candidates: Vec<(PathBuf, Kind, Rule)> = Vec::new();
    let elsewhere = names.iter().flat_map(List::patterns).filter_map(Pattern::as_literal).filter(|path| path.exists());
    for path in scan.secrets.iter().cloned().chain(elsewhere) {
        let subject = Subject::path(&path);
        let rules = names.iter().flat_map(|list| list.rules.iter().map(move |rule| (list.kind, rule)));
        let mut matching =
            rules.filter(|(_, rule)| rule.patterns.iter().any(|pattern| pattern.compare(&subject).exact));
        candidates.extend(matching.next().map(|(kind, rule)| (path.clone(), kind, rule.clone())));
    }
    for path in settings {
        candidates.push((
            path.clone(),
            Kind::Redact,
            guard_rule(path, "it holds a credential, so the run sees a copy without it"),
        ));
    }

    let (mut not_secret, mut seen) = (Vec::new(), BTreeSet::new());
    for (path, kind, rule) in candidates {
        let Some((real, _)) = builder.links.way(&path) else { continue };
        let is_unguarded = |path: &Path| builder.sealed.unguarded().any(|it| it.compare(&Subject::path(path)).covered);
        // An explicit deny stays a denial.
        if is_unguarded(&path) || is_unguarded(&real) || !builder.rights_at(&real).contains(Rights::READ) {
            continue;
        }
        match stand_in(&real, kind, &mut index) {
            None => not_secret.push(path),
            Some(content) if seen.insert(real.clone()) => {
                builder.add((Kind::Deny, Author::Found), &rule, Pattern::literal(&real));
                let stand_ins = &mut builder.sealed.survey.stand_ins;
                let bytes = content.len() + stand_ins.iter().map(|it| it.content.len()).sum::<usize>();
                if stand_ins.len() < MAX_STAND_INS && bytes <= MAX_STAND_IN_BYTES && check_path("", &real).is_ok() {
                    stand_ins.push(StandIn { path: real, content });
                }
            }
            Some(_) => {}
        }
    }

    // Some names are denied also if they are made later, and all are where the scan did not get to.
    let is_denied_by_name = |list: &List| list.kind == Kind::Deny || (list.kind == Kind::Secret && !scan.is_complete());
    for mut list in names.into_iter().filter(is_denied_by_name) {
        let covered = not_secret.iter().filter(|path| list.patterns().any(|it| it.compare(&Subject::path(path)).exact));
        let carve_outs: Vec<Rule> = covered.map(|path| guard_rule(path, "it holds no secret")).collect();
        list.carve_outs.extend(carve_outs);
        builder.sealed.lists.push(List { kind: Kind::Deny, ..list });
    }
}

/// What the run sees in place of `path`, or `None` if it may see the file.
fn stand_in(path: &Path, kind: Kind, index: &mut GitIndex) -> Option<Vec<u8>> {
    if !path.is_file() {
        return None;
    }
    let content = read_small(path).ok();
    let redacted = content.as_deref().filter(|_| kind == Kind::Redact).map(without_credentials);
    if redacted.is_some() && redacted == content {
        return None;
    }
    // A run can put any name in the index, so only equal content shows that the objects have the secret anyway. If it
    // differs, git must see what it has staged, or a commit would record the stand-in.
    match index.staged(path) {
        Some(staged) if content.is_some_and(|content| is_blob(&staged.id, &content)) => None,
        Some(staged) => Some(staged.content),
        None => Some(redacted.unwrap_or_else(|| PLACEHOLDER.into())),
    }
}

/// Asks git what is staged. Most workspaces have no secret file, and then no git is started.
struct GitIndex<'a> {
    repositories: &'a [Repository],
    open: Option<(&'a Repository, Objects)>,
}

impl GitIndex<'_> {
    fn staged(&mut self, path: &Path) -> Option<Object> {
        let holding =
            self.repositories.iter().filter(|it| path.starts_with(&it.work_tree) && !path.starts_with(&it.git_dir));
        let repository = holding.max_by_key(|repository| repository.work_tree.as_os_str().len())?;
        if self.open.as_ref().is_none_or(|(open, _)| *open != repository) {
            self.open = Some((repository, Objects::open(&Git::installed(repository)?).ok()?));
        }
        self.open.as_mut()?.1.staged(path.strip_prefix(&repository.work_tree).ok()?)
    }
}
