//! Extends restrictions to the targets of symbolic links. This covers a link that has a restricted name, a link in a
//! directory component of such a name, and a link inside a guarded directory.

use std::collections::{BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

use agsh_common::rights::Rights;
use agsh_policy::evaluator::hits;
use agsh_policy::{Author, Kind, Pattern, Rule, Subject};

use crate::guards::builder::GuardBuilder;
use crate::guards::files::{entries, is_device};
use crate::guards::scan::Scan;

/// The maximum number of entries that are searched for links beneath one guarded directory, breadth first. Some guarded
/// directories hold a whole software installation.
const MAX_ENTRIES: usize = 500;

pub(crate) fn guard(builder: &mut GuardBuilder, scan: &Scan) {
    builder.apply();
    let workspace = builder.sealed.workspace.clone();
    let mut starts = BTreeSet::from([workspace.clone()]);
    for link in &scan.links {
        starts.extend(link.ancestors().skip(1).take_while(|above| above.starts_with(&workspace)).map(PathBuf::from));
    }
    let starts: Vec<PathBuf> = starts.into_iter().collect();
    if starts.len() > 1 {
        for list in
            builder.sealed.lists.iter_mut().filter(|list| list.author == Author::Manifest && list.kind.restricts())
        {
            let carved: Vec<Pattern> = list.carved().cloned().collect();
            for rule in &mut list.rules {
                builder.links.add_targets(rule, &starts, &carved);
            }
        }
    }

    let lists = builder.sealed.lists.clone();
    for list in lists.iter().filter(|list| list.author.is_guard()) {
        let carved: Vec<Pattern> = list.carved().chain(builder.sealed.unguarded()).cloned().collect();
        for rule in &list.rules {
            // The targets go into a separate list, so that the exceptions of the original list do not apply to them.
            for target in builder.links.targets(rule, &starts, &carved) {
                if list.kind == Kind::RestoreOnly && target.as_literal().is_some_and(|path| path.exists()) {
                    builder.add((Kind::NoRemove, Author::Found), rule, target.clone());
                }
                builder.add((list.kind, Author::Found), rule, target);
            }
            if matches!(list.kind, Kind::Deny | Kind::DenyWrite | Kind::RestoreOnly) {
                for path in rule.patterns.iter().filter_map(Pattern::as_literal) {
                    guard_link_targets_beneath(builder, &path, list.kind, rule);
                }
            }
        }
    }
    for path in scan.restricted.iter().chain(&scan.links) {
        let hits = hits(builder.sealed, &Subject::path(path));
        let guard = hits.iter().find(|hit| hit.list.author.is_guard() && hit.list.kind == Kind::RestoreOnly);
        let Some((rule, is_on_the_way)) = guard.map(|hit| (hit.rule.clone(), hit.effect.is_protected_ancestor()))
        else {
            continue;
        };
        if is_on_the_way {
            protect_links(builder, path, &rule);
        } else {
            guard_link_targets_beneath(builder, path, Kind::RestoreOnly, &rule);
        }
    }
}

/// Protects the symbolic links that are followed to resolve `path`, which is the directory of a guarded file. Removing
/// one of them would make the guarded file disappear.
fn protect_links(builder: &mut GuardBuilder, path: &Path, rule: &Rule) {
    let Some((_, links)) = builder.links.resolve_path(path) else { return };
    for link in links {
        builder.protect_exact_path(&link, rule);
    }
}

/// Guards the target of `top` if it is a symbolic link, and the target of each link beneath it.
fn guard_link_targets_beneath(builder: &mut GuardBuilder, top: &Path, kind: Kind, rule: &Rule) {
    if !builder.links.may_exist(top) {
        return;
    }
    let Ok(status) = top.symlink_metadata() else { return };
    let mut pending = VecDeque::from([(top.to_owned(), status.file_type())]);
    let mut remaining = MAX_ENTRIES;
    while let Some((path, file_type)) = pending.pop_front() {
        if file_type.is_symlink() && !builder.sealed.unguarded().any(|it| it.compare(&Subject::path(&path)).covered) {
            guard_link_target(builder, &path, kind, rule);
        }
        if file_type.is_dir() || (file_type.is_symlink() && path.is_dir()) {
            let listed = entries(&path, remaining);
            remaining -= listed.len();
            pending.extend(listed);
        }
    }
}

fn guard_link_target(builder: &mut GuardBuilder, link: &Path, kind: Kind, rule: &Rule) {
    let Some((real, _)) = builder.links.resolve_path(link) else { return };
    // A link to the workspace or a parent of it, as for a plug-in under development, points to files that the run is
    // meant to change.
    if builder.sealed.workspace.starts_with(&real) || is_device(&real) {
        return;
    }
    if kind != Kind::Deny {
        builder.protect(link, rule);
    } else if builder.exposed_at(&real).contains(Rights::READ) && !real.starts_with("/usr") && !real.starts_with("/etc")
    {
        builder.add((kind, Author::Found), rule, Pattern::literal(&real));
    }
}
