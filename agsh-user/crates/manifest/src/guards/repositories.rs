//! Protects the history of each git repository that exists when the run starts.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt as _;
use std::path::{Path, PathBuf};

use agsh_common::rights::Rights;
use agsh_git::command::Git;
use agsh_git::files::read_small;
use agsh_git::objects::{Objects, is_blob};
use agsh_git::repository;
use agsh_policy::error::Error;
use agsh_policy::groups::group;
use agsh_policy::{
    Author, GIT, HISTORY, Kind, LAYOUT, List, Part, PathVariables, Pattern, Repository, Rule, SUBMODULES, Subject,
};

use crate::guards::builder::{GuardBuilder, guard_rule};
use crate::guards::files::entries;
use crate::guards::scan::Scan;

/// The maximum number of repositories that get their own rules. Each adds about 30 patterns, and two git commands to
/// each run.
const MAX_REPOSITORIES: usize = 32;
/// The maximum number of submodule directories that get their own rules. Any further ones are read-only.
const MAX_WITH_SUBMODULES: usize = 4;

/// Adds the rules for each repository in or around the workspace, and returns the repositories. `around` is the one
/// that contains the workspace, and comes first.
pub(crate) fn guard(
    builder: &mut GuardBuilder,
    around: Option<Repository>,
    scan: &Scan,
    places: &PathVariables,
) -> Result<Vec<Repository>, Error> {
    if let Some(outer) = around.as_ref().filter(|outer| outer.work_tree != places.workspace) {
        grant_enclosing_repository(builder, outer);
    }
    let inner = scan.work_trees.iter().filter(|path| *path != places.workspace).filter_map(|path| repository::at(path));
    let mut repositories: Vec<Repository> = around.into_iter().chain(inner).collect();
    // A bare repository deeper in the workspace is usually a test fixture, which git must be able to check out.
    let is_real = |bare: &&PathBuf| {
        **bare == places.workspace || (bare.parent() == Some(places.workspace) && has_dot_git_suffix(bare))
    };
    let mut git_dirs: Vec<&Path> = Vec::new();
    for git_dir in repositories.iter().map(|it| &it.git_dir).chain(scan.bare.iter().filter(is_real)) {
        // The rules of a repository cover its submodules too.
        let is_covered = git_dirs.iter().any(|known| git_dir == known || git_dir.starts_with(known.join("modules")));
        if !is_covered && builder.exposed_at(&git_dir.join("refs/remotes")).contains(Rights::WRITE) {
            git_dirs.push(git_dir);
        }
    }

    let mut lists = group(LAYOUT, places, Author::Found)?;
    let mut modules = Vec::new();
    for git_dir in git_dirs.iter().take(MAX_REPOSITORIES) {
        let groups: &[&str] = if has_dot_git_suffix(git_dir) { &[HISTORY] } else { &[HISTORY, GIT, LAYOUT] };
        for name in groups {
            add_group(&mut lists, name, git_dir, places)?;
        }
        // The workspace may be a submodule itself.
        let is_a_submodule =
            git_dir.ancestors().any(|above| above.ends_with("modules")) && !has_dot_git_suffix(git_dir);
        if is_a_submodule {
            modules.push(git_dir.to_path_buf());
        }
        let own_dirs = repositories.iter().filter(|it| it.git_dir == *git_dir).map(|it| it.own_dir.as_path());
        modules.extend(own_dirs.chain([*git_dir]).map(|it| it.join("modules")).filter(|it| !entries(it, 1).is_empty()));
        // Creating `shallow` would cut off history. If it exists, git must be able to change it to fetch more history.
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
        for list in history_rules_at_depth(depth, places)? {
            merge(&mut lists, list);
        }
    }
    builder.sealed.lists.extend(lists);

    let is_unprotected = |bare: &&PathBuf| !has_dot_git_suffix(bare) && !git_dirs.contains(&bare.as_path());
    for bare in scan.bare.iter().filter(is_unprotected).take(MAX_REPOSITORIES) {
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

/// Keeps the run from replacing this repository with one of its own, which could have other remotes and no hooks. A
/// linked worktree inside the workspace may still be removed.
fn keep_in_place(builder: &mut GuardBuilder, Repository { work_tree, git_dir, own_dir }: &Repository, is_first: bool) {
    const REASON: &str = "git would then use another repository here, with other remotes and no hooks";
    let dot_git = work_tree.join(".git");
    let mut kept = Vec::new();
    if dot_git != *git_dir && (is_first || own_dir == git_dir) {
        kept.extend([(Kind::NoRemove, dot_git), (Kind::NoRemove, git_dir.join("HEAD"))]);
    }
    if !work_tree.starts_with(&builder.sealed.workspace) {
        kept.push((Kind::DenyWrite, builder.sealed.workspace.join(".git")));
    }
    for (kind, path) in kept {
        if builder.exposed_at(&path).contains(Rights::WRITE) {
            builder.add((kind, Author::Found), &guard_rule(&path, REASON), Pattern::literal(&path));
        }
    }
}

/// Adds those patterns of the guard group `name` that lie inside `git_dir`.
fn add_group(lists: &mut Vec<List>, name: &str, git_dir: &Path, places: &PathVariables) -> Result<(), Error> {
    // A work tree can be inside a bare repository. Patterns that would cover the workspace itself are left out.
    let is_around = |pattern: &Pattern| pattern.compare(&Subject::path(places.workspace)).covered;
    for mut list in group(name, &PathVariables { git_dir: Some(git_dir), ..*places }, Author::Found)? {
        for rule in all_rules(&mut list) {
            rule.patterns.retain(|pattern| pattern.starts_with(git_dir) && !is_around(pattern));
        }
        merge(lists, list);
    }
    Ok(())
}

/// Returns whether the directory's name ends in `.git`. The guard group `git` covers those by name, at any depth.
fn has_dot_git_suffix(git_dir: &Path) -> bool {
    git_dir.as_os_str().as_encoded_bytes().ends_with(b".git")
}

fn all_rules(list: &mut List) -> impl Iterator<Item = &mut Rule> {
    list.rules.iter_mut().chain(&mut list.carve_outs)
}

/// Returns the history rules for every repository at `depth` below the workspace, as wildcard patterns. This is the
/// fallback beyond [`MAX_REPOSITORIES`]. As a side effect, the run cannot remove repositories that it creates at that
/// depth.
fn history_rules_at_depth(depth: usize, places: &PathVariables) -> Result<Vec<List>, Error> {
    let start = places.workspace.iter().count() - 1;
    let any_name = Part::parse("*").map_err(Error::Invalid)?;
    let mut lists = group(HISTORY, places, Author::Found)?;
    for pattern in lists.iter_mut().flat_map(all_rules).flat_map(|rule| &mut rule.patterns) {
        if let Pattern::Path(parts) = pattern {
            parts.splice(start..start, std::iter::repeat_n(any_name.clone(), depth));
        }
    }
    // The patterns for hooks are left out, because `git init` must be able to create those files.
    let is_hooks = |pattern: &Pattern| pattern.to_string().contains("/.git/hooks");
    for rule in lists.iter_mut().flat_map(all_rules) {
        rule.patterns.retain(|pattern| !is_hooks(pattern));
    }
    Ok(lists)
}

/// Adds `list` to `lists`, merging it into an existing list that comes from the same line of the same guard file. This
/// is needed because a manifest can have only a limited number of lists with exceptions.
fn merge(lists: &mut Vec<List>, mut list: List) {
    let origin = |list: &List| list.rules.first().map(|rule| rule.origin.clone());
    match lists.iter_mut().find(|known| origin(known) == origin(&list)) {
        Some(same) => {
            for (known, rule) in all_rules(same).zip(all_rules(&mut list)) {
                known.patterns.append(&mut rule.patterns);
            }
        }
        None => lists.push(list),
    }
}

/// Grants what git needs when the workspace is a subdirectory of a work tree. The work tree's other files stay
/// unreadable.
fn grant_enclosing_repository(builder: &mut GuardBuilder, repository: &Repository) {
    const REASON: &str = "git reads it for the repository that the workspace is in";
    let Repository { work_tree, git_dir, .. } = repository;
    // `${git_dir}` lies outside the workspace, which the manifest's author may not expect. These rules get the author
    // `Link`, so that a ceiling can drop them.
    let mut moved = Vec::new();
    for list in builder.sealed.lists.iter_mut().filter(|list| list.kind.grants() && list.author == Author::Manifest) {
        let rules: Vec<Rule> = list.rules.extract_if(.., |rule| rule.text.starts_with("${git_dir}")).collect();
        if !rules.is_empty() {
            moved.push(List { rules, author: Author::Link, ..list.clone() });
        }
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

/// Returns the tracked files outside the workspace that are unchanged but not older than the index. git reads such a
/// file to compare it, and reports it as modified if it cannot. Granting them reveals nothing, because the run can read
/// the same content from git's objects.
fn unchanged_but_recent(repository: &Repository, workspace: &Path) -> Option<Vec<PathBuf>> {
    /// Each file costs states in the kernel's table.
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
