//! Keeps a run from changing the destination or the effect of the user's next plain `git push` or `git fetch`.
//!
//! The user's own remotes cannot be changed. A run may add a remote, which is then marked as added by a run. Such a
//! remote never becomes a default while the user has a remote of their own.

use std::collections::BTreeSet;
use std::fmt::Write as _;
use std::path::Path;

use agsh_common::rights::Rights;
use agsh_git::config::Entry;
use agsh_git::markers::{ADDED_BY_A_RUN, NAMED_REPOSITORY};
use agsh_policy::links::real_path;
use agsh_sys::path;
use nix::unistd::Pid;

use crate::git_guard::request::subcommand;
use crate::git_guard::view::{DirEntry, RunView};

/// The keys that may change on the user's own remotes, because git and gh set them as a side effect of other commands.
const MUTABLE_KEYS: [&str; 3] = ["promisor", "partialclonefilter", "gh-resolved"];

/// Returns the subsection and the key of `entry`, if it is in `section`.
fn subsection_and_key<'a>(entry: &'a Entry, section: &str) -> Option<(&'a str, &'a str)> {
    str::from_utf8(&entry.key).ok()?.strip_prefix(section)?.strip_prefix('.')?.rsplit_once('.')
}

/// Returns the names of the remotes that have a key for which `wanted` is true.
fn remote_names(entries: &[Entry], wanted: impl Fn(&str) -> bool) -> BTreeSet<&str> {
    entries
        .iter()
        .filter_map(|entry| subsection_and_key(entry, "remote"))
        .filter(|(_, key)| wanted(key))
        .map(|(name, _)| name)
        .collect()
}

/// Checks a config change's effect on remotes. Returns the marker settings to append, or `None` to refuse the change.
pub(crate) fn check_change(
    view: &RunView,
    config_file: &DirEntry,
    present: &[Entry],
    proposed: &[Entry],
) -> Option<String> {
    let git_dir = &config_file.directory.path;
    let mut user_remotes = &remote_names(present, |_| true) - &remote_names(present, |key| key == ADDED_BY_A_RUN);
    // The workspace's remotes can also be defined in an included config file.
    let is_the_workspaces = view.repositories().first().is_some_and(|first| first.git_dir == *git_dir);
    if is_the_workspaces {
        user_remotes.extend(view.remotes());
    }
    let is_fixed = |entry: &&Entry| {
        subsection_and_key(entry, "remote")
            .is_some_and(|(name, key)| user_remotes.contains(name) && !MUTABLE_KEYS.contains(&key))
    };
    if !present.iter().filter(is_fixed).eq(proposed.iter().filter(is_fixed)) {
        return None;
    }

    let is_new_repository = view.rights(&git_dir.join("config")).contains(Rights::REMOVE);
    let all = remote_names(proposed, |_| true);
    let is_bare = proposed.iter().any(|entry| entry.key == b"core.bare" && value(entry) == "true");
    let is_harmless = |entry: &Entry| match (subsection_and_key(entry, "remote"), subsection_and_key(entry, "branch")) {
        (Some(_), _) | (_, Some((_, "remote" | "pushremote"))) if config_file.name != "config" => false,
        // git falls back to `origin` for a branch that has no remote.
        (Some(("origin", _)), _) if !user_remotes.is_empty() && !user_remotes.contains("origin") => false,
        (Some((_, "url")), _) => is_harmless_url(view, git_dir, value(entry), is_new_repository),
        (Some((_, "mirror")), _) => is_new_repository && is_bare,
        (Some((name, "fetch")), _) => is_new_repository || fetches_only_into(name, value(entry)),
        (_, Some((_, "remote" | "pushremote"))) => {
            let allowed = if user_remotes.is_empty() { &all } else { &user_remotes };
            value(entry) == "." || allowed.contains(value(entry))
        }
        _ => true,
    };
    // Existing settings are accepted under any branch name, since renaming a branch moves its settings.
    let is_known = |entry: &Entry| match subsection_and_key(entry, "branch") {
        Some((_, key)) => present
            .iter()
            .any(|old| old.value == entry.value && subsection_and_key(old, "branch").is_some_and(|it| it.1 == key)),
        None => subsection_and_key(entry, "remote").is_none() || present.contains(entry),
    };
    if !proposed.iter().all(|entry| is_harmless(entry) || is_known(entry)) {
        return None;
    }

    let mut markers = String::new();
    for name in (&all - &user_remotes).difference(&remote_names(proposed, |key| key == ADDED_BY_A_RUN)) {
        let name = name.replace('\\', "\\\\").replace('"', "\\\"");
        let _ = write!(markers, "[remote \"{name}\"]\n\t{ADDED_BY_A_RUN} = true\n");
    }
    // In a new clone, record the repository that it came from, so that later runs in the clone can reach it too.
    let is_a_url = |entry: &&Entry| subsection_and_key(entry, "remote").is_some_and(|(_, key)| key == "url");
    let is_recorded = |address: &&str| {
        proposed.iter().any(|entry| entry.key == NAMED_REPOSITORY.as_bytes() && value(entry) == *address)
    };
    let named = proposed.iter().filter(is_a_url).find_map(|entry| view.repository_at(value(entry)));
    if is_new_repository
        && let Some(address) = named
        && !is_recorded(&address)
    {
        let (section, key) = NAMED_REPOSITORY.split_once('.')?;
        let _ = write!(markers, "[{section}]\n\t{key} = \"{address}\"\n");
    }
    Some(markers)
}

/// Whether the process `git` is running `git remote remove` on one of the user's own remotes, in the workspace's
/// repository.
pub(crate) fn is_removing_user_remote(view: &RunView, git: Pid) -> bool {
    let is_there = || {
        std::fs::read_link(format!("/proc/{git}/cwd")).ok().as_ref()
            == view.repositories().first().map(|it| &it.work_tree)
    };
    let words = subcommand(git);
    let [command, action, name] = words.as_slice() else { return false };
    command == "remote"
        && ["remove", "rm"].contains(&action.as_str())
        && view.remotes().any(|user_remotes| user_remotes == name)
        && is_there()
}

fn value(entry: &Entry) -> &str {
    entry.value.as_ref().and_then(|text| str::from_utf8(&text.kept).ok()).unwrap_or_default()
}

/// Whether `refspec` writes only under `refs/remotes/REMOTE/`. With any other destination, the next fetch could
/// overwrite or prune the user's branches or tags.
fn fetches_only_into(remote: &str, refspec: &str) -> bool {
    refspec.split_once(':').is_none_or(|(_, destination)| destination.starts_with(&format!("refs/remotes/{remote}/")))
}

/// Whether a remote may have this URL. A push to a local path runs the hooks of the repository there, so the run must
/// not be able to write them.
fn is_harmless_url(view: &RunView, git_dir: &Path, url: &str, is_new_repository: bool) -> bool {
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
    // The run must also be unable to replace the directory, or a symlink on the way to it.
    !has_open_hooks && !view.may_write(&real) && real == path::normalize(&named)
}
