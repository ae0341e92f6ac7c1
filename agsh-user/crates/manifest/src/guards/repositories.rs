//! Protects the history of each repository that is there at the start.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt as _;
use std::path::{Path, PathBuf};

use agsh_common::rights::Rights;
use agsh_git::files::read_small;
use agsh_git::command::Git;
use agsh_git::objects::{Objects, is_blob};
use agsh_git::repository;
use agsh_policy::error::Error;
use agsh_policy::groups::group;
use agsh_policy::{
    Author, GIT, HISTORY, Kind, LAYOUT, List, Part, Pattern, Places, Repository, Rule, SUBMODULES, Subject,
};

use crate::guards::builder::{GuardBuilder, guard_rule};
use crate::guards::files::entries;
use crate::guards::scan::Scan;

/// Each takes about 30 patterns, and two calls of git for each run.
const MAX_REPOSITORIES: usize = 32;
/// The submodules of any further ones can only be read.
const MAX_WITH_SUBMODULES: usize = 4;

/// Returns the repositories, with the one `around` the workspace first.
pub(crate) fn guard(
    builder: &mut GuardBuilder,
    around: Option<Repository>,
    scan: &Scan,
    places: &Places,
) -> Result<Vec<Repository>, Error> {
    if let Some(outer) = around.as_ref().filter(|outer| outer.work_tree != places.workspace) {
        grant_enclosing_repository(builder, outer);
    }
    let inner = scan.work_trees.iter().filter(|path| *path != places.workspace).filter_map(|path| repository::at(path));
    let mut repositories: Vec<Repository> = around.into_iter().chain(inner).collect();
    // A bare repository further down is mostly a test's fixture, whose files git must be able to check out.
    let is_real = |bare: &&PathBuf| {
        **bare == places.workspace || (bare.parent() == Some(places.workspace) && has_dot_git_suffix(bare))
    };
    let mut git_dirs: Vec<&Path> = Vec::new();
    for git_dir in repositories.iter().map(|it| &it.git_dir).chain(scan.bare.iter().filter(is_real)) {
        // The rules of a repository cover its submodules too.
        let is_covered = git_dirs.iter().any(|known| git_dir == known || git_dir.starts_with(known.join("modules")));
        if !is_covered && builder.rights_at(&git_dir.join("refs/remotes")).contains(Rights::WRITE) {
            git_dirs.push(git_dir);
        }
    }

    let (mut lists, mut modules) = (group(LAYOUT, places, Author::Found)?, Vec::new());
    for git_dir in git_dirs.iter().take(MAX_REPOSITORIES) {
        let groups: &[&str] = if has_dot_git_suffix(git_dir) { &[HISTORY] } else { &[HISTORY, GIT, LAYOUT] };
        for name in groups {
            add_group(&mut lists, name, git_dir, places)?;
        }
        // The workspace may be a submodule itself.
        let is_a_submodule =
            git_dir.ancestors().any(|above| above.ends_with("modules")) && !has_dot_git_suffix(git_dir);
        modules.extend(is_a_submodule.then(|| git_dir.to_path_buf()));
        let own_dirs = repositories.iter().filter(|it| it.git_dir == *git_dir).map(|it| it.own_dir.as_path());
        modules.extend(own_dirs.chain([*git_dir]).map(|it| it.join("modules")).filter(|it| !entries(it, 1).is_empty()));
        // A repository that is shallow already must be able to deepen.
        let shallow = git_dir.join("shallow");
        if !shallow.exists() {
            let rule = guard_rule(&shallow, "git would prune the history that it cuts off; fetch without --depth");
            builder.add((Kind::DenyWrite, Author::Found), &rule, Pattern::literal(&shallow));
        }
    }
    modules.dedup();
    for directory in modules.iter().take(MAX_WITH_SUBMODULES) {
        let closed = lists.iter_mut().find(|list| list.kind == Kind::DenyWrite);
        if let Some(list) = closed {
            list.carve_outs.push(Rule::built_in(directory, "it has rules of its own"));
        }
        add_group(&mut lists, SUBMODULES, directory, places)?;
    }
    let rest = git_dirs.iter().skip(MAX_REPOSITORIES).filter_map(|git_dir| git_dir.strip_prefix(places.workspace).ok());
    for depth in rest.map(|way| way.iter().count() - 1).collect::<BTreeSet<_>>() {
        history_rules_at_depth(depth, places)?.into_iter().for_each(|list| merge(&mut lists, list));
    }
    builder.sealed.lists.extend(lists);

    for bare in scan
        .bare
        .iter()
        .filter(|bare| !has_dot_git_suffix(bare) && !git_dirs.contains(&bare.as_path()))
        .take(MAX_REPOSITORIES)
    {
        let rule = guard_rule(bare, "git takes this directory for a repository, and obeys its settings and hooks");
        for name in ["config", "hooks", "commondir"] {
            builder.protect(&bare.join(name), &rule);
        }
    }
    repositories.truncate(2 * MAX_REPOSITORIES);
    for (index, repository) in repositories.iter().enumerate() {
        keep_in_place(builder, repository, index == 0);
    }
    Ok(repositories)
}

/// Otherwise a run could put a repository of its own in this one's place, with other remotes and no hooks. A linked
/// worktree inside the workspace may be removed.
fn keep_in_place(builder: &mut GuardBuilder, Repository { work_tree, git_dir, own_dir }: &Repository, is_first: bool) {
    const REASON: &str = "git would then use another repository here, with other remotes and no hooks";
    let (dot_git, own) = (work_tree.join(".git"), builder.sealed.workspace.join(".git"));
    let mut kept = Vec::new();
    if dot_git != *git_dir && (is_first || own_dir == git_dir) {
        kept.extend([(Kind::NoRemove, dot_git), (Kind::NoRemove, git_dir.join("HEAD"))]);
    }
    if !work_tree.starts_with(&builder.sealed.workspace) {
        kept.push((Kind::DenyWrite, own));
    }
    for (kind, path) in kept {
        if builder.rights_at(&path).contains(Rights::WRITE) {
            builder.add((kind, Author::Found), &guard_rule(&path, REASON), Pattern::literal(&path));
        }
    }
}

/// Adds the rules of a group that are about `git_dir`.
fn add_group(lists: &mut Vec<List>, name: &str, git_dir: &Path, places: &Places) -> Result<(), Error> {
    // Some people keep their work trees inside a bare repository.
    let is_around = |pattern: &Pattern| pattern.compare(&Subject::path(places.workspace)).covered;
    for mut list in group(name, &Places { git_dir: Some(git_dir), ..*places }, Author::Found)? {
        all_rules(&mut list).for_each(|rule| rule.patterns.retain(|it| it.starts_with(git_dir) && !is_around(it)));
        merge(lists, list);
    }
    Ok(())
}

/// The group `git` covers such a directory wherever it is.
fn has_dot_git_suffix(git_dir: &Path) -> bool {
    git_dir.as_os_str().as_encoded_bytes().ends_with(b".git")
}

fn all_rules(list: &mut List) -> impl Iterator<Item = &mut Rule> {
    list.rules.iter_mut().chain(&mut list.carve_outs)
}

/// For a workspace with too many repositories to name. The run then cannot remove those that it makes at that depth either.
fn history_rules_at_depth(depth: usize, places: &Places) -> Result<Vec<List>, Error> {
    let (start, any_name) = (places.workspace.iter().count() - 1, Part::parse("*").map_err(Error::Invalid)?);
    let mut lists = group(HISTORY, places, Author::Found)?;
    for pattern in lists.iter_mut().flat_map(all_rules).flat_map(|rule| &mut rule.patterns) {
        if let Pattern::Path(parts) = pattern {
            parts.splice(start..start, std::iter::repeat_n(any_name.clone(), depth));
        }
    }
    // `git init` makes these.
    let is_hooks = |pattern: &Pattern| pattern.to_string().contains("/.git/hooks");
    lists.iter_mut().flat_map(all_rules).for_each(|rule| rule.patterns.retain(|pattern| !is_hooks(pattern)));
    Ok(lists)
}

/// A manifest can have only so many lists with carve-outs, so those from one place in one file are joined.
fn merge(lists: &mut Vec<List>, mut list: List) {
    let origin = |list: &List| list.rules.first().map(|rule| rule.origin.clone());
    match lists.iter_mut().find(|known| origin(known) == origin(&list)) {
        Some(same) => all_rules(same)
            .zip(all_rules(&mut list))
            .for_each(|(known, rule)| known.patterns.append(&mut rule.patterns)),
        None => lists.push(list),
    }
}

/// Lets git work where the workspace is a part of the work tree. The run gets none of the other files.
fn grant_enclosing_repository(builder: &mut GuardBuilder, repository: &Repository) {
    const REASON: &str = "git reads it for the repository that the workspace is in";
    let Repository { work_tree, git_dir, .. } = repository;
    // `${git_dir}` is not where the manifest's author expected it, so a ceiling may take it away.
    let mut moved = Vec::new();
    for list in builder.sealed.lists.iter_mut().filter(|list| list.kind.grants() && list.author == Author::Manifest) {
        let rules: Vec<Rule> = list.rules.extract_if(.., |rule| rule.text.starts_with("${git_dir}")).collect();
        moved.extend((!rules.is_empty()).then(|| List { rules, author: Author::Link, ..list.clone() }));
    }
    builder.sealed.lists.extend(moved);
    if !builder.rights_at(git_dir).contains(Rights::READ) {
        return;
    }
    let workspace = builder.sealed.workspace.clone();
    for above in workspace.ancestors().skip(1).take_while(|above| above.starts_with(work_tree)) {
        builder.grant(Kind::Listing, above, REASON);
        for name in [".git", ".gitignore", ".gitattributes", ".gitmodules", ".mailmap"] {
            if above.join(name).symlink_metadata().is_ok_and(|status| status.is_file()) {
                builder.grant(Kind::Read, &above.join(name), REASON);
            }
        }
    }
    for path in unchanged_but_recent(repository, &workspace).unwrap_or_default() {
        builder.grant(Kind::Read, &path, REASON);
    }
}

/// git reads a file that was touched no earlier than the index, and takes it for changed if it cannot. These are such files outside
/// the workspace whose content the run can get from the objects anyway.
fn unchanged_but_recent(repository: &Repository, workspace: &Path) -> Option<Vec<PathBuf>> {
    /// Each takes states of the kernel's table.
    const MAX_FILES: usize = 32;
    let git = Git::installed(repository)?;
    let indexed = repository.own_dir.join("index").metadata().ok()?.mtime();
    let is_recent = |path: &PathBuf| {
        !path.starts_with(workspace)
            && path.symlink_metadata().is_ok_and(|file| file.is_file() && file.mtime().max(file.ctime()) >= indexed)
    };
    let tracked = git.lines(&["-c", "core.quotePath=false", "ls-files"], "").ok()?;
    let recent = tracked.iter().map(|name| repository.work_tree.join(name)).filter(is_recent).take(MAX_FILES);
    let mut objects = Objects::open(&git).ok()?;
    let mut is_unchanged = |path: &PathBuf| {
        let staged = objects.staged(path.strip_prefix(&repository.work_tree).ok()?)?;
        Some(is_blob(&staged.id, &read_small(path).ok()?))
    };
    Some(recent.filter(|path| is_unchanged(path) == Some(true)).collect())
}
