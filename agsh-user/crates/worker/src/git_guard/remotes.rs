//! Keeps a run from changing where the user's next plain `git push` or `git fetch` goes, or what it does there.
//!
//! The user's own remotes stay as they are. A run may add one, which is then marked, and never becomes a default while
//! the user has one.

use std::collections::BTreeSet;
use std::fmt::Write as _;
use std::path::Path;

use agsh_common::rights::Rights;
use agsh_git::config::Entry;
use agsh_git::markers::{ADDED_BY_A_RUN, NAMED_REPOSITORY};
use agsh_policy::links::real_path;
use agsh_sys::path;
use nix::unistd::Pid;

use crate::git_guard::filter::subcommand;
use crate::git_guard::view::{Place, View};

/// Keys of the user's own remotes that git and gh set in the course of other work.
const NOTES: [&str; 3] = ["promisor", "partialclonefilter", "gh-resolved"];

/// The subsection and the key, if `entry` is in `section`.
fn parts<'a>(entry: &'a Entry, section: &str) -> Option<(&'a str, &'a str)> {
    str::from_utf8(&entry.key).ok()?.strip_prefix(section)?.strip_prefix('.')?.rsplit_once('.')
}

fn names(entries: &[Entry], wanted: impl Fn(&str) -> bool) -> BTreeSet<&str> {
    entries
        .iter()
        .filter_map(|entry| parts(entry, "remote"))
        .filter(|(_, key)| wanted(key))
        .map(|(name, _)| name)
        .collect()
}

/// Returns the marks to add, or `None` to refuse the change.
pub(crate) fn vet(view: &View, place: &Place, present: &[Entry], proposed: &[Entry]) -> Option<String> {
    let git_dir = &place.directory.path;
    let mut own = &names(present, |_| true) - &names(present, |key| key == ADDED_BY_A_RUN);
    // These can also come from a file that this one includes.
    let is_the_workspaces = view.repositories().first().is_some_and(|first| first.git_dir == *git_dir);
    own.extend(view.remotes().filter(|_| is_the_workspaces));
    let is_fixed =
        |entry: &&Entry| parts(entry, "remote").is_some_and(|(name, key)| own.contains(name) && !NOTES.contains(&key));
    present.iter().filter(is_fixed).eq(proposed.iter().filter(is_fixed)).then_some(())?;

    let is_new_repository = view.rights(&git_dir.join("config")).contains(Rights::REMOVE);
    let all = names(proposed, |_| true);
    let is_bare = proposed.iter().any(|entry| entry.key == b"core.bare" && value(entry) == "true");
    let is_harmless = |entry: &Entry| match (parts(entry, "remote"), parts(entry, "branch")) {
        (Some(_), _) | (_, Some((_, "remote" | "pushremote"))) if place.name != "config" => false,
        // git falls back on this name for a branch that has no remote.
        (Some(("origin", _)), _) if !own.is_empty() && !own.contains("origin") => false,
        (Some((_, "url")), _) => is_harmless_url(view, git_dir, value(entry), is_new_repository),
        (Some((_, "mirror")), _) => is_new_repository && is_bare,
        (Some((name, "fetch")), _) => is_new_repository || fetches_only_into(name, value(entry)),
        (_, Some((_, "remote" | "pushremote"))) => {
            value(entry) == "." || if own.is_empty() { &all } else { &own }.contains(value(entry))
        }
        _ => true,
    };
    // A branch that is renamed takes its settings along.
    let is_known = |entry: &Entry| match parts(entry, "branch") {
        Some((_, key)) => {
            present.iter().any(|old| old.value == entry.value && parts(old, "branch").is_some_and(|it| it.1 == key))
        }
        None => parts(entry, "remote").is_none() || present.contains(entry),
    };
    proposed.iter().all(|entry| is_harmless(entry) || is_known(entry)).then_some(())?;

    let mut marks = String::new();
    for name in (&all - &own).difference(&names(proposed, |key| key == ADDED_BY_A_RUN)) {
        let name = name.replace('\\', "\\\\").replace('"', "\\\"");
        let _ = write!(marks, "[remote \"{name}\"]\n\t{ADDED_BY_A_RUN} = true\n");
    }
    // Later runs in a clone reach where it came from.
    let is_a_url = |entry: &&Entry| parts(entry, "remote").is_some_and(|(_, key)| key == "url");
    let is_noted = |address: &&str| {
        proposed.iter().any(|entry| entry.key == NAMED_REPOSITORY.as_bytes() && value(entry) == *address)
    };
    let named = proposed.iter().filter(is_a_url).find_map(|entry| view.repository_at(value(entry)));
    if let Some(address) = named.filter(|address| is_new_repository && !is_noted(address)) {
        let (section, key) = NAMED_REPOSITORY.split_once('.')?;
        let _ = write!(marks, "[{section}]\n\t{key} = \"{address}\"\n");
    }
    Some(marks)
}

/// Whether the process is a `git remote remove` of one of the user's own, in the workspace's repository.
pub(crate) fn is_removing_the_users(view: &View, git: Pid) -> bool {
    let is_there = || {
        std::fs::read_link(format!("/proc/{git}/cwd")).ok().as_ref()
            == view.repositories().first().map(|it| &it.work_tree)
    };
    let words = subcommand(git);
    let [command, action, name] = words.as_slice() else { return false };
    command == "remote"
        && ["remove", "rm"].contains(&action.as_str())
        && view.remotes().any(|own| own == name)
        && is_there()
}

fn value(entry: &Entry) -> &str {
    entry.value.as_ref().and_then(|text| str::from_utf8(&text.kept).ok()).unwrap_or_default()
}

/// Another destination would have the next fetch overwrite or prune the user's branches or tags.
fn fetches_only_into(remote: &str, refspec: &str) -> bool {
    refspec.split_once(':').is_none_or(|(_, destination)| destination.starts_with(&format!("refs/remotes/{remote}/")))
}

/// A push to a path runs the hooks that are there, so the run must not be able to write any.
fn is_harmless_url(view: &View, git_dir: &Path, url: &str, is_new_repository: bool) -> bool {
    let path = match url.strip_prefix("file://") {
        Some(path) if path.contains('%') => return false,
        Some(path) => path,
        None if url.split('/').next().is_some_and(|first| first.contains(':')) => return true,
        None if url.starts_with('~') => return false,
        None => url,
    };
    let named = if git_dir.ends_with(".git") { git_dir.with_file_name(path) } else { git_dir.join(path) };
    let Ok(real) = real_path(&named) else { return false };
    let has_open_hooks = view.may_write(&real.join("hooks/pre-receive"));
    if is_new_repository {
        return !has_open_hooks || real.join(".git").exists() || view.is_private(&real);
    }
    // Nor may it put another directory in that one's place.
    !has_open_hooks && !view.may_write(&real) && real == path::normalize(&named)
}
