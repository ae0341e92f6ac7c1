//! Writes the pointer files `.git` and `commondir`, which tell git where a work tree's git directory and settings are.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt as _;
use std::path::{Path, PathBuf};

use agsh_sys::notify::Answer;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::Pid;

use crate::git_guard::directory::Directory;
use crate::git_guard::request::Operation;
use crate::git_guard::view::{DirEntry, RunView, to_answer};

/// The most `git worktree add` commands that are tracked at once.
const MAX_ADDITIONS: usize = 64;
/// The files in a git directory through which git can be made to start a program.
const SENSITIVE: [&str; 4] = ["config", "config.worktree", "commondir", "hooks/post-checkout"];

#[derive(Default)]
pub(crate) struct Pointers {
    /// The threads that are adding a worktree, each with its `worktrees/NAME` directory, oldest first.
    additions: VecDeque<(Pid, PathBuf)>,
}

impl Pointers {
    pub(crate) fn create(
        &mut self,
        view: &RunView,
        thread: Pid,
        operation: &Operation,
        entry: &DirEntry,
    ) -> Option<Answer> {
        let is_create = matches!(operation, Operation::Create);
        // `gitdir` is not vetted, but its creation shows that a worktree is being added, and where.
        if entry.name == "gitdir" && is_create {
            self.begin_addition(thread, entry.directory.path.clone());
        }
        if !view.is_vetted(&entry.path()) {
            return None;
        }
        if entry.name == "commondir" && is_create && view.is_vetted_git_file(&entry.path()) {
            let index = self.additions.iter().position(|(adding_thread, worktree_dir)| {
                *adding_thread == thread && *worktree_dir == entry.directory.path
            })?;
            self.additions.remove(index);
            return write_instead(entry, b"../..\n");
        }
        if entry.name != ".git" || !view.is_vetted_git_file(&entry.path()) {
            return None;
        }
        // Only a program that will write nothing gets an empty marker. For any other it is better to fail at the open,
        // unless it is unpacking a dependency.
        let is_in_a_dependency = view.may_write(&entry.directory.path.join("agsh.toml"));
        let may_be_a_marker = matches!(operation, Operation::Touch) || is_in_a_dependency;
        if let Some(answer) = self.write_gitfile(view, thread, entry) {
            return Some(answer);
        }
        if may_be_a_marker { make_marker(entry) } else { None }
    }

    fn begin_addition(&mut self, thread: Pid, worktree_dir: PathBuf) {
        if !worktree_dir.parent().is_some_and(|parent| parent.ends_with("worktrees")) {
            return;
        }
        self.additions.retain(|(adding_thread, _)| *adding_thread != thread);
        if self.additions.len() == MAX_ADDITIONS {
            self.additions.pop_front();
        }
        self.additions.push_back((thread, worktree_dir));
    }

    /// Writes a new worktree's `.git` file, if the directory that it points to points back and is safe from the run.
    fn write_gitfile(&self, view: &RunView, thread: Pid, entry: &DirEntry) -> Option<Answer> {
        let (_, worktree_dir) = self.additions.iter().find(|(adding_thread, _)| *adding_thread == thread)?;
        let line = |label: &[u8], path: &Path| [label, path.as_os_str().as_bytes(), b"\n"].concat();
        let (back_pointer, _) =
            Directory::at(worktree_dir).and_then(|worktree_dir| worktree_dir.read("gitdir".as_ref())).ok()?;
        // git trims whitespace at the end of the line, and would then use a different directory from the one checked
        // here.
        let is_plain = !worktree_dir.as_os_str().as_bytes().iter().any(u8::is_ascii_control);
        let is_protected = !SENSITIVE.iter().any(|name| view.may_write(&worktree_dir.join(name)));
        // The git directory must be one that cannot be replaced by a symlink later: `.git`, or that of a known
        // repository.
        let git_dir = worktree_dir.parent()?.parent()?;
        let is_stable = git_dir.ends_with(".git") || view.repositories().iter().any(|known| known.git_dir == git_dir);
        if !is_stable || back_pointer != line(b"", &entry.path()) || !is_plain || !is_protected {
            return None;
        }
        write_instead(entry, &line(b"gitdir: ", worktree_dir))
    }
}

/// Writes the content that git is about to write, and gives git a memfd whose data is discarded. The filter does not
/// stop the calls that follow the open, so git's own data could not be checked later.
fn write_instead(DirEntry { directory, name }: &DirEntry, content: &[u8]) -> Option<Answer> {
    let sink = memfd_create(c"vetted", MFdFlags::MFD_CLOEXEC).ok()?;
    match directory.create(name, content, None) {
        Ok(()) => Some(Answer::Descriptor(sink, None)),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => None,
        failure => Some(to_answer(failure)),
    }
}

/// Creates an empty `.git` file. Such a file only stops git from searching parent directories, which is why uv creates
/// one. The calling process gets a sealed memfd, on which every write fails.
fn make_marker(DirEntry { directory, name }: &DirEntry) -> Option<Answer> {
    let sink = memfd_create(c"marker", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING).ok()?;
    fcntl(&sink, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL)).ok()?;
    let is_empty =
        directory.create(name, b"", None).is_ok() || directory.read(name).is_ok_and(|(content, _)| content.is_empty());
    is_empty.then_some(Answer::Descriptor(sink, None))
}
