//! Puts git's settings and the steps of a rebase in place, once their content is vetted.

use std::ffi::OsStr;
use std::fs::Permissions;
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt as _;

use agsh_common::rights::Rights;
use agsh_git::config;
use agsh_git::markers::MADE_BY_A_RUN;
use agsh_sandbox::Covered;
use agsh_sys::notify::Answer;

use crate::git_guard::view::{Place, View, done};
use crate::git_guard::{allowlist, covered, rebase, remotes};

/// Ends the name under which new content waits to be renamed. The guards make that name vetted too.
const DRAFT_SUFFIX: &str = ".agsh";

/// The caller may still hold `lock` open, so the bytes that were vetted go to a new file.
pub(crate) fn commit(view: &View, covered: &[Covered], place: &Place, lock: &OsStr) -> Option<Answer> {
    let Place { directory, name } = place;
    let mut draft = name.clone();
    draft.push(DRAFT_SUFFIX);
    let covered = covered.iter().find(|covered| covered.path == place.path());
    if !(covered.is_some() || view.is_gits_own(&place.path()))
        || !view.is_gits_own(&directory.path.join(&draft))
        || !view.rights(&directory.path.join(lock)).contains(Rights::WRITE | Rights::REMOVE)
    {
        return None;
    }
    let (proposed, mode) = directory.read(lock).ok()?;
    let written = if name == "git-rebase-todo" {
        (directory.path.ends_with("rebase-merge") && rebase::starts_no_program(&proposed)).then_some(())?;
        replace(view, place, &draft, &proposed, mode)
    } else if directory.path.ends_with("worktrees") {
        // This is no git directory. Every name in it is vetted.
        return None;
    } else if let Some(covered) = covered {
        let (present, proposed) = covered::with_credentials(covered, &proposed)?;
        covered::write(covered, &vet(view, place, Some(&present), proposed)?)
    } else {
        let present = match directory.read(name) {
            Ok((present, _)) => Some(present),
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(_) => return None,
        };
        replace(view, place, &draft, &vet(view, place, present.as_deref(), proposed)?, mode)
    };
    Some(done(written.and_then(|()| directory.remove(lock))))
}

/// What to write, if the change is harmless. It has notes of what the run made, which no run can take out again.
fn vet(view: &View, place: &Place, present: Option<&[u8]>, mut proposed: Vec<u8>) -> Option<Vec<u8>> {
    let (old, new) = (config::parse(present.unwrap_or_default())?, config::parse(&proposed)?);
    allowlist::permits(&old, &new).then_some(())?;
    let mut notes = remotes::vet(view, place, &old, &new)?;
    if present.is_none() && place.name == "config" {
        let (section, key) = MADE_BY_A_RUN.split_once('.')?;
        notes.extend(["[", section, "]\n\t", key, " = true\n"]);
    }
    if !notes.is_empty() {
        proposed.extend(if proposed.ends_with(b"\n") { "" } else { "\n" }.bytes().chain(notes.bytes()));
        // A last line that ends in a backslash would swallow the first of the notes.
        let added = config::parse(notes.as_bytes())?;
        config::parse(&proposed)?.iter().eq(new.iter().chain(&added)).then_some(())?;
    }
    Some(proposed)
}

fn replace(view: &View, Place { directory, name }: &Place, draft: &OsStr, content: &[u8], mode: u32) -> io::Result<()> {
    match directory.replace(name, draft, content, mode) {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => {
            view.unmounted(directory, error)?.overwrite(name, content, mode)
        }
        result => result,
    }
}

/// `git init` flips the owner's right to execute and flips it back. No other change is made.
pub(crate) fn probe_mode(view: &View, place: &Place, mode: u32) -> Option<Answer> {
    (place.name == "config" && view.is_gits_own(&place.path())).then_some(())?;
    let ((_, present), mode) = (place.directory.file(&place.name).ok()?, mode & !libc::S_IFMT);
    let flip =
        || view.change(&place.directory, |it| it.file(&place.name)?.0.set_permissions(Permissions::from_mode(mode)));
    (mode | libc::S_IXUSR == present | libc::S_IXUSR).then(|| done(flip()))
}
