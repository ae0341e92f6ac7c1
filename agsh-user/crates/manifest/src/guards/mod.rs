//! Guards: defaults that protect the user from a run, and that only `unguard` or an approval lifts.
//!
//! The groups are the files of `policies/guards`. Most are the same rules for every run. The rest of this module adds
//! what depends on the files that are there at the start.

pub(crate) mod git_settings;
pub(crate) mod link_targets;
pub(crate) mod name_filter;
pub mod redact;
pub(crate) mod repositories;
pub(crate) mod scan;
pub(crate) mod secrets;

use std::os::unix::ffi::OsStrExt as _;
use std::path::{Path, PathBuf};

use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_git::{history, repository};
use agsh_policy::error::Error;
use agsh_policy::evaluator::hits;
use agsh_policy::groups::{dependencies, group, lists};
use agsh_policy::{
    Author, Effect, Hit, Kind, Links, List, PROJECT_TOP, Pattern, Places, Repository, Rule, SECRETS, SealedManifest,
    Subject, Survey,
};

use crate::guards::scan::Scan;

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
        let is_outright = |other: &List| {
            let rules = other.rules.iter().filter(|rule| rule.text.starts_with(['/', '~']));
            Effect::of(other.kind).granted.contains(Effect::of(list.kind).granted & (Rights::READ | Rights::WRITE))
                && rules.flat_map(|rule| &rule.patterns).any(|pattern| *pattern == named)
        };
        if list.patterns().any(|pattern| *pattern == named) && !declared.iter().any(is_outright) {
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

    let mut found = Found { sealed, links, lists: Vec::new() };
    let repositories = repositories::guard(&mut found, repository, &scan, &places)?;
    found.cover_tops(&repositories, &mut scan, &places)?;
    let settings = git_settings::guard(&mut found, &repositories)?;
    link_targets::guard(&mut found, &scan);
    found.pin(&scan);
    secrets::hide(&mut found, secret_names, &scan, &settings.files, &repositories);
    found.apply();
    sealed.survey.remotes = settings.remotes;
    // What the manifest only keeps from being written, git can still add.
    let is_untouchable = |path: &&PathBuf| {
        let is_firm = |hit: &Hit| {
            hit.list.kind == Kind::Deny || (hit.list.author != Author::Manifest && hit.list.kind.restricts())
        };
        hits(sealed, &Subject::path(path)).iter().any(|hit| is_firm(hit) && !hit.effect.is_on_the_way())
    };
    let hidden = sealed.survey.stand_ins.iter().map(|stand_in| &stand_in.path);
    let untouchable: Vec<PathBuf> =
        scan.restricted.iter().chain(&scan.secrets).chain(hidden).filter(is_untouchable).cloned().collect();
    complete_survey(&mut sealed.survey, &workspace, scan, &untouchable, repositories, &settings.ignored);
    sealed.reach_repositories(settings.urls.iter().map(String::as_str))
}

/// Collects the rules that the files at the start call for.
pub struct Found<'a> {
    sealed: &'a mut SealedManifest,
    links: &'a mut Links,
    lists: Vec<List>,
}

impl Found<'_> {
    /// What is granted at `path` and not denied, by the rules that have been applied so far.
    fn declared(&self, path: &Path) -> Rights {
        if self.sealed.private_dir_of(path).is_some() {
            return Rights::NONE;
        }
        hits(self.sealed, &Subject::path(path)).iter().fold(Effect::default(), |sum, hit| sum | hit.effect).declared()
    }

    /// Adds `pattern` to a rule that is cited as `like` is.
    fn add(&mut self, (kind, author): (Kind, Author), like: &Rule, pattern: Pattern) {
        let index = self
            .lists
            .iter()
            .position(|list| (list.kind, list.author) == (kind, author) && list.carve_outs.is_empty())
            .unwrap_or_else(|| {
                self.lists.push(List::new(kind, author, Vec::new()));
                self.lists.len() - 1
            });
        let rules = &mut self.lists[index].rules;
        match rules.iter_mut().find(|rule| (&rule.origin, &rule.text) == (&like.origin, &like.text)) {
            Some(rule) if rule.patterns.contains(&pattern) => {}
            Some(rule) => rule.patterns.push(pattern),
            None => rules.push(Rule { patterns: vec![pattern], ..like.clone() }),
        }
    }

    /// Guards the file that `path` leads to, and each link on the way there, as far as the run could change them.
    fn protect(&mut self, path: &Path, like: &Rule) {
        let Some((real, way)) = self.links.way(path) else { return };
        for path in way.into_iter().chain([real]) {
            if self.declared(&path).contains(Rights::WRITE) && !is_device(&path) {
                self.keep(&path, like);
            }
        }
    }

    fn keep(&mut self, path: &Path, like: &Rule) {
        for kind in [Kind::RestoreOnly, Kind::NoRemove] {
            self.add((kind, Author::Found), like, Pattern::literal(path));
        }
    }

    fn grant(&mut self, kind: Kind, path: &Path, reason: &str) {
        if path.to_str().is_some() && !self.declared(path).contains(Effect::of(kind).granted) {
            self.add((kind, Author::Link), &Rule::built_in(path, reason), Pattern::literal(path));
            if self.sealed.private_dir_of(path).is_some_and(|private| private != path) {
                self.sealed.kept.retain(|kept| !kept.starts_with(path));
                self.sealed.kept.push(path.into());
                self.sealed.kept.sort();
            }
        }
    }

    /// Applies the group for the workspace's top to each repository beneath it.
    fn cover_tops(&mut self, repositories: &[Repository], scan: &mut Scan, places: &Places) -> Result<(), Error> {
        /// Each takes about 130 patterns.
        const MAX_TOPS: usize = 8;
        let tops = repositories.iter().map(|repository| repository.work_tree.as_path());
        for top in tops.filter(|top| top.starts_with(places.workspace) && *top != places.workspace).take(MAX_TOPS) {
            for rule in group(PROJECT_TOP, &Places { workspace: top, ..*places }, Author::Found)?
                .iter()
                .flat_map(|list| &list.rules)
            {
                rule.patterns
                    .iter()
                    .for_each(|pattern| self.add((Kind::RestoreOnly, Author::Found), rule, pattern.clone()));
                scan.restricted
                    .extend(rule.patterns.iter().filter_map(Pattern::as_literal).filter(|path| path.exists()));
            }
        }
        Ok(())
    }

    /// A guarded name can be removed, so that the run can clear away what it has cloned. A file that is there at the
    /// start cannot, and a rule for its very path also keeps the directories above it in their places.
    fn pin(&mut self, scan: &Scan) {
        /// Each byte can take one state of the kernel's table. The paths nearest the top come first.
        const MAX_BYTES: usize = 1000;
        let mut bytes = 0;
        for path in &scan.restricted {
            let hits = hits(self.sealed, &Subject::path(path));
            let guard = hits.iter().find(|hit| hit.list.kind == Kind::RestoreOnly && !hit.effect.is_on_the_way());
            let Some((list, rule)) = guard.map(|hit| (hit.list.clone(), hit.rule.clone())) else { continue };
            bytes += path.as_os_str().len() - self.sealed.workspace.as_os_str().len();
            if bytes > MAX_BYTES {
                // There is no room to name the rest, so no guarded name can be removed.
                return self.lists.push(List { kind: Kind::NoRemove, author: Author::Found, ..list });
            }
            self.add((Kind::NoRemove, Author::Found), &rule, Pattern::literal(path));
        }
    }

    /// Makes what has been added count for [`Self::declared`].
    fn apply(&mut self) {
        for list in std::mem::take(&mut self.lists) {
            if !self.sealed.lists.contains(&list) {
                self.sealed.lists.push(list);
            }
        }
    }
}

/// A guard for one path that the start has found.
fn found_rule(path: &Path, reason: &str) -> Rule {
    Rule { origin: "guard".into(), ..Rule::built_in(path, reason) }
}

/// A link to `/dev/null` is how a history, a settings file or git's hooks are turned off.
fn is_device(path: &Path) -> bool {
    path.parent() == Some(Path::new("/dev"))
}

/// The entries of `directory`, in order. It has none if it cannot be read.
fn entries(directory: &Path, most: usize) -> Vec<(PathBuf, std::fs::FileType)> {
    let listed = std::fs::read_dir(directory).into_iter().flatten().flatten().take(most);
    let mut entries: Vec<_> = listed.filter_map(|entry| Some((entry.path(), entry.file_type().ok()?))).collect();
    entries.sort_unstable_by(|a, b| a.0.as_os_str().cmp(b.0.as_os_str()));
    entries
}

/// `users_own` is the user's own list of names for git to ignore, which the new one takes the place of.
fn complete_survey(
    survey: &mut Survey,
    workspace: &Path,
    scan: Scan,
    untouchable: &[PathBuf],
    repositories: Vec<Repository>,
    users_own: &str,
) {
    survey.restricted = scan.restricted;
    if let Some(top) = repositories.first().map(|first| &first.work_tree).filter(|top| workspace.starts_with(top)) {
        let line = |path: &Path| Some(ignore_pattern(path.strip_prefix(top).ok()?));
        let mut lines = Vec::new();
        let way: Vec<&Path> = workspace.ancestors().take_while(|above| above != top).collect();
        for step in way.into_iter().rev() {
            lines.extend(step.parent().and_then(line).map(|parent| format!("{parent}/*")));
            lines.extend(line(step).map(|step| format!("!{step}")));
        }
        for path in untouchable {
            // `git add` complains of a tracked file whose directory is ignored.
            lines.extend(line(path).map(|it| if path.is_dir() { format!("{it}/**\n!{it}/**/") } else { it }));
        }
        if !lines.is_empty() {
            survey.ignored = format!("{users_own}\n{}\n", lines.join("\n"));
        }
    }
    for repository in &repositories {
        let names = ["config", "config.worktree", "commondir", "hooks"];
        let paths =
            [&repository.git_dir, &repository.own_dir].into_iter().flat_map(|it| names.map(|name| it.join(name)));
        survey.restricted.extend(paths.filter(|path| path.exists()).chain([history::directory(repository)]));
    }
    survey.restricted.sort();
    survey.restricted.dedup();
    survey.repositories = repositories;
}

/// A line of a `.gitignore` that matches just this path beneath the top.
fn ignore_pattern(path: &Path) -> String {
    let mut pattern = String::new();
    for name in path {
        pattern.push('/');
        for c in String::from_utf8_lossy(name.as_bytes()).chars() {
            match c {
                '*' | '?' | '[' | '\\' | ' ' => pattern.extend(['\\', c]),
                '\n' | '\r' => pattern.push('?'),
                _ => pattern.push(c),
            }
        }
    }
    pattern
}
