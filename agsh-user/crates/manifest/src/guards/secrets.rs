//! Hides each secret file that exists when the run starts behind a stand-in, which programs can read without an error.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use agsh_common::rights::Rights;
use agsh_git::command::Git;
use agsh_git::files::read_small;
use agsh_git::objects::{Object, Objects, is_blob};
use agsh_policy::validate::check_path;
use agsh_policy::{Author, Kind, List, MAX_STAND_IN_BYTES, MAX_STAND_INS, Pattern, Repository, Rule, StandIn, Subject};

use crate::guards::builder::{GuardBuilder, guard_rule};
use crate::guards::redact::without_credentials;
use crate::guards::scan::Scan;

/// The default content of a stand-in. Programs that load it see a config file with only a comment.
const PLACEHOLDER: &[u8] = b"# agsh hides this file from the run. To read it, name it in the manifest's `unguard`.\n";

/// Denies the secret files and records a stand-in for each. `names` are the lists of the guard group for secrets, and
/// `settings` are the paths of git's config files.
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
        if let Some((kind, rule)) = matching.next() {
            candidates.push((path.clone(), kind, rule.clone()));
        }
    }
    for path in settings {
        candidates.push((
            path.clone(),
            Kind::Redact,
            guard_rule(path, "it holds a credential, so the run sees a copy without it"),
        ));
    }

    let mut not_secret = Vec::new();
    let mut seen = BTreeSet::new();
    for (path, kind, rule) in candidates {
        let Some((real, _)) = builder.links.resolve_path(&path) else { continue };
        let is_unguarded = |path: &Path| builder.sealed.unguarded().any(|it| it.compare(&Subject::path(path)).covered);
        // A file that is already unreadable gets no stand-in, so that reading it still fails.
        if is_unguarded(&path) || is_unguarded(&real) || !builder.exposed_at(&real).contains(Rights::READ) {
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

    // The group's deny lists also apply to files that are created later. If the scan was incomplete, all secret names
    // are denied by pattern. Files that were found to hold no secret become exceptions.
    let is_denied_by_name = |list: &List| list.kind == Kind::Deny || (list.kind == Kind::Secret && !scan.is_complete());
    for mut list in names.into_iter().filter(is_denied_by_name) {
        let covered = not_secret.iter().filter(|path| list.patterns().any(|it| it.compare(&Subject::path(path)).exact));
        let carve_outs: Vec<Rule> = covered.map(|path| guard_rule(path, "it holds no secret")).collect();
        list.carve_outs.extend(carve_outs);
        builder.sealed.lists.push(List { kind: Kind::Deny, ..list });
    }
}

/// Returns the content that the run sees in place of `path`, or `None` if the run may read the real file.
fn stand_in(path: &Path, kind: Kind, index: &mut GitIndex) -> Option<Vec<u8>> {
    if !path.is_file() {
        return None;
    }
    let content = read_small(path).ok();
    let redacted = if kind == Kind::Redact { content.as_deref().map(without_credentials) } else { None };
    if redacted.is_some() && redacted == content {
        return None;
    }
    // Being tracked does not make a file public, because a run can add any name to the index. Only identical content
    // shows that git's objects already hold the secret. If the content differs, the stand-in is the staged content, or
    // else a commit would record the placeholder.
    match index.staged(path) {
        Some(staged) if content.is_some_and(|content| is_blob(&staged.id, &content)) => None,
        Some(staged) => Some(staged.content),
        None => Some(redacted.unwrap_or_else(|| PLACEHOLDER.into())),
    }
}

/// Looks up staged files. git is started only on the first lookup, and most workspaces have no secret file to look up.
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
