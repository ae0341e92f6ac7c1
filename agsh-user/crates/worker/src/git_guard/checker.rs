//! Decides how to answer one system call that the seccomp filter has stopped. Throughout this module, an answer of
//! `None` lets the call continue to the kernel's own checks.

use std::os::unix::ffi::OsStrExt as _;
use std::path::Path;

use agsh_common::rights::Rights;
use agsh_sandbox::Covered;
use agsh_sys::notify::{Answer, Call};
use nix::errno::Errno;
use nix::unistd::Pid;

use crate::git_guard::checkout::Checkouts;
use crate::git_guard::directory::{Directory, split};
use crate::git_guard::pointers::Pointers;
use crate::git_guard::recognize::Recognizer;
use crate::git_guard::request::{MKDIR, Operation, Request};
use crate::git_guard::view::{DirEntry, RunView, to_answer};
use crate::git_guard::{remotes, settings};

/// The file names for which the worker also handles calls from programs other than git.
const VETTED_NAMES: [&[u8]; 6] = [b"config", b"config.worktree", b"git-rebase-todo", b"gitdir", b".git", b"commondir"];
/// The files at the top of a git directory that even git may not remove.
const NEVER_REMOVED: [&str; 4] = ["HEAD", "packed-refs", "index", "config"];

pub(crate) struct GitWriteChecker {
    view: RunView,
    covered: Vec<Covered>,
    pointers: Pointers,
    checkouts: Checkouts,
    pub recognizer: Recognizer,
}

impl GitWriteChecker {
    pub(crate) fn new(view: RunView, covered: Vec<Covered>) -> Self {
        Self {
            view,
            covered,
            pointers: Pointers::default(),
            checkouts: Checkouts::new(),
            recognizer: Recognizer::default(),
        }
    }

    pub(crate) fn handle(&mut self, call: &Call) -> Option<Answer> {
        let thread = call.thread;
        // Only git's `mkdir` matters, and npm makes this call several times for each file.
        if call.number == MKDIR && !self.recognizer.is_git(thread) {
            return None;
        }
        let (operation, base, path) = match Request::of(call)? {
            Request::Name { operation, base, path } => (operation, base, path),
            Request::StatCheckout => return self.checkouts.stat(thread),
            Request::CloseCheckout => return self.checkouts.close(&self.view, thread),
        };
        let (parent, name) = split(&path);
        let is_vetted_name = VETTED_NAMES.contains(&name.as_bytes());
        if !is_vetted_name
            && matches!(operation, Operation::Create | Operation::Touch | Operation::Unpack | Operation::Chmod { .. })
        {
            return None;
        }
        let is_git = self.recognizer.is_git(thread);
        // Libraries such as libgit2 also remove refs, so paths in a git directory are handled for any program.
        let is_in_a_git_directory = memchr::memmem::find(path.as_os_str().as_bytes(), b".git/").is_some();
        if !(is_git || is_vetted_name || is_in_a_git_directory) || matches!(name.as_bytes(), b"" | b"." | b"..") {
            return None;
        }
        // The worker's own threads run the verbs, which get no exemption from the rules.
        if !is_git && Path::new(&format!("/proc/self/task/{thread}")).exists() {
            return None;
        }
        let entry = DirEntry { directory: Directory::open(thread, base, parent).ok()?, name: name.into() };
        if is_git && let Some(refusal) = self.checkouts.check_pending_unlink(&self.view, thread, &operation, &entry) {
            return Some(refusal);
        }
        // `git remote remove` deletes a remote's refs and its branches' settings before the step that the guard
        // refuses, so those earlier steps must be refused too.
        let is_a_lock = Path::new(name).extension().is_some_and(|extension| extension == "lock");
        let may_be_part_of_removal =
            name == "config" || name == "packed-refs" || path.iter().any(|name| name == "remotes");
        if is_git && may_be_part_of_removal && !is_a_lock && remotes::is_removing_user_remote(&self.view, thread) {
            return (name != "config").then_some(Answer::Return(Err(Errno::EACCES)));
        }
        match operation {
            Operation::Rename { from } if split(&from).0 == parent && is_vetted_name => {
                settings::commit(&self.view, &self.covered, &entry, split(&from).1)
            }
            Operation::Rename { from } => self.rename(thread, &from, &entry, is_git),
            Operation::Chmod { mode } => settings::probe_mode(&self.view, &entry, mode),
            Operation::Create | Operation::Touch | Operation::Unpack => {
                self.pointers.create(&self.view, thread, &operation, &entry)
            }
            _ if self.is_in_git_directory(&entry) => self.change_git_data(&operation, &entry, is_git),
            _ if is_git && !self.view.is_private(&entry.path()) => {
                self.checkouts.change(&self.view, thread, operation, entry)
            }
            _ => None,
        }
    }

    /// Whether `entry` is inside a git directory, as opposed to a work tree.
    fn is_in_git_directory(&self, entry: &DirEntry) -> bool {
        let path = entry.path();
        let rights = self.view.rights(&path);
        let is_known = self.view.repositories().iter().any(|repository| {
            path.starts_with(&repository.git_dir) && !repository.work_tree.starts_with(&repository.git_dir)
        });
        is_known || rights.contains(Rights::WRITE | Rights::VETTED) || path.iter().any(|name| name == ".git")
    }

    /// Whether `entry` is an object, or one of agsh's own refs. These are never removed or replaced, but git is told
    /// that the call succeeded, so that `git gc` continues.
    fn is_permanent(&self, entry: &DirEntry) -> bool {
        let path = entry.path();
        let rights = self.view.rights(&path);
        let is_agsh_ref = path.ancestors().any(|above| above.ends_with("refs/agsh")) && !rights.contains(Rights::WRITE);
        rights.is_write_once() || is_agsh_ref
    }

    fn rename(&mut self, thread: Pid, from: &Path, to: &DirEntry, is_git: bool) -> Option<Answer> {
        if to.name == "index" {
            self.checkouts.end(thread);
        }
        // `git branch --move` also renames the branch's reflog. The kernel still denies a new name that has more
        // rights.
        if is_git && from.iter().any(|name| name == "logs") {
            let (parent, name) = split(from);
            let source = Directory::open(thread, None, parent).ok()?;
            let is_a_log = |path: &Path| {
                self.view.may_write(path)
                    && !self.view.rights(path).is_write_once()
                    && path.iter().any(|part| part == "logs")
            };
            let lacks_remove_right = !self.view.rights(&source.path.join(name)).contains(Rights::REMOVE);
            let are_logs = is_a_log(&source.path.join(name)) && is_a_log(&to.path()) && source.file(name).is_ok();
            if !lacks_remove_right || !are_logs {
                return None;
            }
            return Some(to_answer(source.move_to(name, &to.directory, &to.name)));
        }
        // git is replacing a permanent file. Keep the existing file, and remove git's new copy instead.
        if !is_git || !self.is_permanent(to) || to.directory.file(&to.name).is_err() {
            return None;
        }
        let (parent, name) = split(from);
        let source = Directory::open(thread, None, parent).ok()?;
        if !self.view.rights(&source.path.join(name)).contains(Rights::WRITE | Rights::REMOVE) {
            return None;
        }
        Some(to_answer(source.remove(name)))
    }

    /// Handles an unlink, rmdir or symlink inside a git directory.
    fn change_git_data(&self, operation: &Operation, entry: &DirEntry, is_git: bool) -> Option<Answer> {
        let DirEntry { directory, name } = entry;
        let rights = self.view.rights(&entry.path());
        // The only vetted file that may be removed is `commondir`, which is deleted along with its worktree.
        let is_data =
            rights.contains(Rights::WRITE) || (name == "commondir" && self.view.is_vetted_git_file(&entry.path()));
        let lacks_remove_right = is_data && !rights.contains(Rights::REMOVE);
        let is_at_the_top = || directory.file("config".as_ref()).is_ok() && directory.path.join("objects").is_dir();
        match operation {
            Operation::Unlink if self.is_permanent(entry) => is_git.then_some(Answer::Return(Ok(()))),
            Operation::Unlink
                if lacks_remove_right && !(NEVER_REMOVED.iter().any(|kept| name == kept) && is_at_the_top()) =>
            {
                Some(to_answer(directory.remove(name)))
            }
            Operation::Rmdir if lacks_remove_right && !is_at_the_top() => {
                Some(to_answer(directory.remove_directory(name)))
            }
            // git tries to remove `logs` after each ref that it deletes. Failing the call here keeps that from being
            // logged as a denial.
            Operation::Rmdir if is_git && name == "logs" && !rights.contains(Rights::REMOVE) => {
                Some(Answer::Return(Err(Errno::ENOTEMPTY)))
            }
            // `git init` creates this link to probe for symlink support. Its target cannot lead out of the directory.
            Operation::Symlink { target } if target == Path::new("testing") && rights.contains(Rights::WRITE) => {
                Some(to_answer(directory.link(name, target)))
            }
            _ => None,
        }
    }
}
