//! Decides about one stopped call, and does the write. `None` always leaves the call to the kernel.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::fs::Permissions;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt as _;
use std::os::unix::fs::PermissionsExt as _;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use agsh_common::rights::Rights;
use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::Pid;

use super::directory::{Directory, split};
use super::filter::Request;
use super::{allowlist, rebase};
use crate::policy::Access;
use crate::sys::notify::Answer;
use crate::worker::Rules;

/// Ends the name under which new content waits to be renamed. The role `git` makes that name vetted too.
const DRAFT_SUFFIX: &str = ".agsh";
/// How many `git worktree add` can be between their first and last file at once.
const MAX_ADDITIONS: usize = 64;
/// In a git directory, the names through which git finds a program to start.
const SENSITIVE: [&str; 4] = ["config", "config.worktree", "commondir", "hooks/post-checkout"];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Config,
    Todo,
    /// `worktrees/NAME/gitdir`. It is not vetted, but it tells that a worktree is being added, and where.
    BackPointer,
    /// A worktree's `.git`.
    Gitfile,
    CommonDir,
}

impl Kind {
    fn of(name: &OsStr) -> Option<Self> {
        match name.as_bytes() {
            b"config" | b"config.worktree" => Some(Self::Config),
            b"git-rebase-todo" => Some(Self::Todo),
            b"gitdir" => Some(Self::BackPointer),
            b".git" => Some(Self::Gitfile),
            b"commondir" => Some(Self::CommonDir),
            _ => None,
        }
    }
}

pub fn is_of_interest(path: &Path) -> bool {
    Kind::of(split(path).1).is_some()
}

pub struct Vetter {
    rules: Arc<Rules>,
    /// The threads that are adding a worktree, each with its `worktrees/NAME`. The newest is last.
    additions: VecDeque<(Pid, PathBuf)>,
}

impl Vetter {
    pub fn new(rules: Arc<Rules>) -> Self {
        Self { rules, additions: VecDeque::new() }
    }

    pub fn consider(&mut self, thread: Pid, request: &Request) -> Option<Answer> {
        // The verbs are held to the rules as they stand.
        if Path::new(&format!("/proc/self/task/{thread}")).exists() {
            return None;
        }
        let (Request::Rename { to: path, .. } | Request::Chmod { path, .. } | Request::Create { path }) = request;
        let (parent, name) = split(path);
        let (kind, directory) = (Kind::of(name)?, Directory::open(thread, parent).ok()?);
        if kind != Kind::BackPointer && !self.holds(directory.path.join(name), Rights::VETTED) {
            return None;
        }
        match (request, kind) {
            (Request::Rename { from, .. }, Kind::Config | Kind::Todo) if split(from).0 == parent => {
                self.commit(kind, &directory, split(from).1, name)
            }
            (Request::Chmod { mode, .. }, Kind::Config) => probe_mode(&directory, name, *mode),
            (Request::Create { .. }, Kind::BackPointer) => {
                self.begin_addition(thread, directory.path);
                None
            }
            (Request::Create { .. }, Kind::Gitfile) => self.write_gitfile(thread, &directory, name),
            (Request::Create { .. }, Kind::CommonDir) => {
                let index = self.additions.iter().position(|(who, own)| *who == thread && *own == directory.path)?;
                self.additions.remove(index);
                write_instead(&directory, name, b"../..\n")
            }
            _ => None,
        }
    }

    fn holds(&self, path: PathBuf, need: Rights) -> bool {
        self.rules.judge().is_ok_and(|judge| judge.decide(&Access::Path { path, need }).allowed)
    }

    /// The caller may still hold `lock` open, so the bytes that were vetted go to a new file.
    fn commit(&self, kind: Kind, directory: &Directory, lock: &OsStr, name: &OsStr) -> Option<Answer> {
        let mut draft = name.to_owned();
        draft.push(DRAFT_SUFFIX);
        let holds = |name: &OsStr, need| self.holds(directory.path.join(name), need);
        if !holds(&draft, Rights::VETTED) || !holds(lock, Rights::WRITE | Rights::REMOVE) {
            return None;
        }
        let (content, mode) = directory.read(lock).ok()?;
        let harmless = if kind == Kind::Todo {
            directory.path.ends_with("rebase-merge") && rebase::starts_no_program(&content)
        } else if holds("HEAD".as_ref(), Rights::VETTED) {
            // This is no git directory. In `worktrees`, for one, every name is vetted.
            false
        } else {
            match directory.read(name) {
                Ok((present, _)) => allowlist::permits(&present, &content),
                Err(error) => error.kind() == ErrorKind::NotFound && allowlist::permits(b"", &content),
            }
        };
        harmless.then(|| done(directory.replace(name, &draft, &content, mode).and_then(|()| directory.remove(lock))))
    }

    fn begin_addition(&mut self, thread: Pid, own: PathBuf) {
        if !own.parent().is_some_and(|parent| parent.ends_with("worktrees")) {
            return;
        }
        self.additions.retain(|(who, _)| *who != thread);
        if self.additions.len() == MAX_ADDITIONS {
            self.additions.pop_front();
        }
        self.additions.push_back((thread, own));
    }

    fn write_gitfile(&self, thread: Pid, directory: &Directory, name: &OsStr) -> Option<Answer> {
        let (_, own) = self.additions.iter().find(|(who, _)| *who == thread)?;
        let line = |label: &[u8], path: &Path| [label, path.as_os_str().as_bytes(), b"\n"].concat();
        let (back_pointer, _) = Directory::open(thread, own).and_then(|own| own.read("gitdir".as_ref())).ok()?;
        // git trims the line's end, and would then go to another directory than the one that is judged here.
        let is_plain = !own.as_os_str().as_bytes().iter().any(u8::is_ascii_control);
        let is_protected = !SENSITIVE.iter().any(|name| self.holds(own.join(name), Rights::WRITE));
        if back_pointer != line(b"", &directory.path.join(name)) || !is_plain || !is_protected {
            return None;
        }
        write_instead(directory, name, &line(b"gitdir: ", own))
    }
}

/// Writes what git is about to, and gives git a file that leads nowhere. No call that follows is stopped,
/// so there would be no later moment at which to vet what git wrote.
fn write_instead(directory: &Directory, name: &OsStr, content: &[u8]) -> Option<Answer> {
    let sink = memfd_create(c"vetted", MFdFlags::MFD_CLOEXEC).ok()?;
    match directory.create(name, content, None) {
        Ok(()) => Some(Answer::Descriptor(sink)),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => None,
        failure => Some(done(failure)),
    }
}

/// `git init` flips the owner's right to execute and flips it back. No other change is made.
fn probe_mode(directory: &Directory, name: &OsStr, mode: u32) -> Option<Answer> {
    let ((file, present), mode) = (directory.file(name).ok()?, mode & !libc::S_IFMT);
    (mode | libc::S_IXUSR == present | libc::S_IXUSR).then(|| done(file.set_permissions(Permissions::from_mode(mode))))
}

fn done(result: io::Result<()>) -> Answer {
    Answer::Return(result.map_err(|error| error.raw_os_error().map_or(Errno::EIO, Errno::from_raw)))
}
