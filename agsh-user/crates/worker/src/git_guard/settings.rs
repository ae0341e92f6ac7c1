//! Installs new git config files and rebase todo lists, after checking their content.

use std::ffi::OsStr;
use std::fs::Permissions;
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt as _;

use agsh_common::rights::Rights;
use agsh_git::config;
use agsh_git::markers::MADE_BY_A_RUN;
use agsh_sandbox::Covered;
use agsh_sys::notify::Answer;

use crate::git_guard::view::{DirEntry, RunView, to_answer};
use crate::git_guard::{allowlist, covered, rebase, remotes};

/// The suffix of the temporary file that new content is written to before the rename. The guards mark that name as
/// vetted too.
const DRAFT_SUFFIX: &str = ".agsh";

/// Handles git's rename of the file `lock` to `entry`. The process may still have `lock` open for writing, so the
/// checked bytes are written to a new file instead.
pub(crate) fn commit(view: &RunView, covered: &[Covered], entry: &DirEntry, lock: &OsStr) -> Option<Answer> {
    let DirEntry { directory, name } = entry;
    let mut draft = name.clone();
    draft.push(DRAFT_SUFFIX);
    let covered = covered.iter().find(|covered| covered.path == entry.path());
    if !(covered.is_some() || view.is_vetted_git_file(&entry.path()))
        || !view.is_vetted_git_file(&directory.path.join(&draft))
        || !view.rights(&directory.path.join(lock)).contains(Rights::WRITE | Rights::REMOVE)
    {
        return None;
    }
    let (proposed, mode) = directory.read(lock).ok()?;
    let written = if name == "git-rebase-todo" {
        if !directory.path.ends_with("rebase-merge") || !rebase::starts_no_program(&proposed) {
            return None;
        }
        replace(view, entry, &draft, &proposed, mode)
    } else if directory.path.ends_with("worktrees") {
        // `worktrees` is not a git directory itself, although every name in it is vetted.
        return None;
    } else if let Some(covered) = covered {
        let (present, proposed) = covered::with_credentials(covered, &proposed)?;
        covered::write(covered, &check_change(view, entry, Some(&present), proposed)?)
    } else {
        let present = match directory.read(name) {
            Ok((present, _)) => Some(present),
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(_) => return None,
        };
        replace(view, entry, &draft, &check_change(view, entry, present.as_deref(), proposed)?, mode)
    };
    Some(to_answer(written.and_then(|()| directory.remove(lock))))
}

/// Returns the config to write, or `None` to refuse the change. Markers for what the run has created are appended, and
/// no run can remove them later.
fn check_change(view: &RunView, entry: &DirEntry, present: Option<&[u8]>, mut proposed: Vec<u8>) -> Option<Vec<u8>> {
    let old = config::parse(present.unwrap_or_default())?;
    let new = config::parse(&proposed)?;
    if !allowlist::permits(&old, &new) {
        return None;
    }
    let mut markers = remotes::check_change(view, entry, &old, &new)?;
    if present.is_none() && entry.name == "config" {
        let (section, key) = MADE_BY_A_RUN.split_once('.')?;
        markers.extend(["[", section, "]\n\t", key, " = true\n"]);
    }
    if !markers.is_empty() {
        if !proposed.ends_with(b"\n") {
            proposed.push(b'\n');
        }
        proposed.extend(markers.bytes());
        // Parse the result again, since a last line that ends in a backslash would swallow the first line of the
        // markers.
        let added = config::parse(markers.as_bytes())?;
        if !config::parse(&proposed)?.iter().eq(new.iter().chain(&added)) {
            return None;
        }
    }
    Some(proposed)
}

fn replace(
    view: &RunView,
    DirEntry { directory, name }: &DirEntry,
    draft: &OsStr,
    content: &[u8],
    mode: u32,
) -> io::Result<()> {
    match directory.replace(name, draft, content, mode) {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => {
            view.unmounted(directory, error)?.overwrite(name, content, mode)
        }
        result => result,
    }
}

/// Handles the `chmod` with which `git init` toggles the owner's execute bit on `config` and restores it. Any other
/// mode change is left to the kernel.
pub(crate) fn probe_mode(view: &RunView, entry: &DirEntry, mode: u32) -> Option<Answer> {
    if entry.name != "config" || !view.is_vetted_git_file(&entry.path()) {
        return None;
    }
    let (_, present) = entry.directory.file(&entry.name).ok()?;
    let mode = mode & !libc::S_IFMT;
    if mode | libc::S_IXUSR != present | libc::S_IXUSR {
        return None;
    }
    Some(to_answer(
        view.change(&entry.directory, |dir| dir.file(&entry.name)?.0.set_permissions(Permissions::from_mode(mode))),
    ))
}
