//! Tracks git while it changes a work tree, and writes a guarded file on its behalf if that restores trusted content.
//!
//! After a failed write git would continue, and leave the tree partly old and partly new. So in that case git is
//! terminated and its changes are undone.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Seek as _, Write as _};
use std::path::{Path, PathBuf};

use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_git::files;
use agsh_sandbox::CHECKOUT_FD;
use agsh_sys::command;
use agsh_sys::notify::Answer;
use agsh_sys::process::PidFd;
use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use crate::git_guard::directory::Directory;
use crate::git_guard::journal::{Journal, write_content};
use crate::git_guard::request::{Operation, subcommand};
use crate::git_guard::trust::{Content, Trust};
use crate::git_guard::view::{DirEntry, RunView, to_answer};

/// The most git processes whose checkouts are tracked at once.
const MAX_CHECKOUTS: usize = 16;

struct Checkout {
    thread: Pid,
    process: PidFd,
    journal: Journal,
    /// The file that git is currently writing: its destination, the memfd that git writes to instead, and its mode.
    writing: Option<(DirEntry, File, u32)>,
    /// A file that could not be unlinked because it is a mount point, although git was told that it was. git's next
    /// call must recreate it.
    pending_unlink: Option<PathBuf>,
}

pub(crate) struct Checkouts {
    /// The checkouts in progress, oldest first.
    all: VecDeque<Checkout>,
    trust: Trust,
}

impl Checkouts {
    pub(crate) fn new() -> Self {
        Self { all: VecDeque::new(), trust: Trust::new() }
    }

    fn find(&mut self, thread: Pid) -> Option<&mut Checkout> {
        self.all.iter_mut().find(|checkout| checkout.thread == thread && !checkout.process.has_ended())
    }

    fn find_or_begin(&mut self, thread: Pid) -> Option<&mut Checkout> {
        if self.find(thread).is_none() {
            self.all.retain(|checkout| !checkout.process.has_ended());
            if self.all.len() == MAX_CHECKOUTS {
                self.all.pop_front();
            }
            // `git clean` needs no undo. If it cannot remove a file, it reports that and leaves a consistent tree.
            if subcommand(thread).first().is_some_and(|command| command == "clean") {
                return None;
            }
            let process = PidFd::open(thread).ok()?;
            self.all.push_back(Checkout {
                thread,
                process,
                journal: Journal::default(),
                writing: None,
                pending_unlink: None,
            });
        }
        self.find(thread)
    }

    /// Stops tracking a checkout because git has written its index. The changes so far are then final.
    pub(crate) fn end(&mut self, thread: Pid) {
        self.all.retain(|checkout| checkout.thread != thread);
    }

    /// Called before each of git's calls is handled. Aborts the checkout if a file could not be unlinked and this call
    /// does not recreate it.
    pub(crate) fn check_pending_unlink(
        &mut self,
        view: &RunView,
        thread: Pid,
        operation: &Operation,
        entry: &DirEntry,
    ) -> Option<Answer> {
        let path = self.find(thread)?.pending_unlink.take()?;
        let writes_it = matches!(operation, Operation::CheckOut { .. }) && entry.path() == path;
        if writes_it { None } else { Some(self.abort(view, thread, &path)) }
    }

    /// Handles one change that git makes to a work tree, and records it in the checkout's journal.
    pub(crate) fn change(
        &mut self,
        view: &RunView,
        thread: Pid,
        operation: Operation,
        entry: DirEntry,
    ) -> Option<Answer> {
        let path = entry.path();
        let DirEntry { directory, name } = &entry;
        let rights = view.rights(&path);
        let checkout = self.find_or_begin(thread)?;
        match operation {
            Operation::Unlink => self.unlink(view, thread, &entry, rights),
            Operation::CheckOut { .. } | Operation::Symlink { .. } if rights.contains(Rights::WRITE) => {
                // If the path exists, git's call fails, and there is nothing to undo.
                if path.symlink_metadata().is_err() {
                    checkout.journal.record_created(path);
                }
                None
            }
            Operation::CheckOut { mode } => {
                let memory = File::from(memfd_create(c"checkout", MFdFlags::MFD_CLOEXEC).ok()?);
                let copy = memory.try_clone().ok()?;
                checkout.writing = Some((entry, memory, mode));
                Some(Answer::Descriptor(copy.into(), Some(CHECKOUT_FD)))
            }
            Operation::Symlink { target } => Some(self.write(view, thread, &entry, &Content::Link(target))),
            Operation::Mkdir if path.symlink_metadata().is_err() => {
                checkout.journal.record_created_directory(path.clone());
                if view.is_vetted(&path) {
                    return Some(to_answer(view.change(directory, |dir| dir.make_directory(name))));
                }
                if rights.contains(Rights::WRITE_DIR) {
                    return None;
                }
                Some(self.try_with_run_rights(view, thread, &path, || directory.make_directory(name)))
            }
            Operation::Rmdir => {
                checkout.journal.record_removed_directory(path.clone());
                if !view.is_vetted(&path) {
                    return None;
                }
                Some(to_answer(view.change(directory, |dir| dir.remove_directory(name))))
            }
            _ => None,
        }
    }

    fn unlink(&mut self, view: &RunView, thread: Pid, entry: &DirEntry, rights: Rights) -> Option<Answer> {
        let path = entry.path();
        let DirEntry { directory, name } = entry;
        if path.symlink_metadata().ok()?.is_dir() {
            return None;
        }
        let is_vetted = view.is_vetted(&path);
        // A file that the run may not read is not saved, since the attempt would be logged as a denial.
        if rights.contains(Rights::READ)
            && let Some(checkout) = self.find(thread)
            && let Some(content) = checkout.journal.save(entry)
            && is_vetted
        {
            self.trust.remember(&path, &content);
        }
        if rights.contains(Rights::REMOVE) && !is_vetted {
            return None;
        }
        if !is_vetted || !(rights.contains(Rights::REMOVE) || Trust::may_remove(view, thread, &path)) {
            return Some(self.try_with_run_rights(view, thread, &path, || directory.remove(name)));
        }
        match view.change(directory, |dir| dir.remove(name)) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                self.find(thread)?.pending_unlink = Some(path);
                Some(Answer::Return(Ok(())))
            }
            result => Some(to_answer(result)),
        }
    }

    /// Fails git's `fstat` of the memfd, whose size and times git would record in its index. git then stats the real
    /// file instead.
    pub(crate) fn stat(&mut self, thread: Pid) -> Option<Answer> {
        self.find(thread)?.writing.as_ref()?;
        Some(Answer::Return(Err(Errno::ENOSYS)))
    }

    /// Handles git's `close` of the memfd: checks the content, and writes it to the real file.
    pub(crate) fn close(&mut self, view: &RunView, thread: Pid) -> Option<Answer> {
        let (entry, mut memory, mode) = self.find(thread)?.writing.take()?;
        let answer = match memory.rewind().and_then(|()| files::read_open(&memory)) {
            Ok(bytes) => self.write(view, thread, &entry, &Content::File { bytes, mode: mode & !umask_of(thread) }),
            Err(_) => self.abort(view, thread, &entry.path()),
        };
        // git does not always check the result of `close`, so a failed write aborts the checkout instead.
        if !matches!(answer, Answer::Return(Ok(()))) && self.find(thread).is_some() {
            self.abort(view, thread, &entry.path());
        }
        None
    }

    fn write(&mut self, view: &RunView, thread: Pid, entry: &DirEntry, content: &Content) -> Answer {
        let path = entry.path();
        let DirEntry { directory, name } = entry;
        let answer = if view.is_vetted(&path) && self.trust.may_write(view, thread, &path, content) {
            to_answer(write_content(view, entry, content))
        } else {
            self.try_with_run_rights(view, thread, &path, || create(directory, name.as_ref(), content))
        };
        if let (Answer::Return(Ok(())), Some(checkout)) = (&answer, self.find(thread)) {
            checkout.journal.record_created(path);
        }
        answer
    }

    /// Attempts `change` on a new thread, which has only the run's ordinary rights, and aborts the checkout if that
    /// fails. An approval may have allowed the change since the run started. Otherwise the kernel logs the denial.
    fn try_with_run_rights(
        &mut self,
        view: &RunView,
        thread: Pid,
        path: &Path,
        change: impl FnOnce() -> io::Result<()> + Send,
    ) -> Answer {
        let result =
            std::thread::scope(|scope| std::thread::Builder::new().spawn_scoped(scope, change).ok()?.join().ok());
        match result {
            Some(Ok(())) => Answer::Return(Ok(())),
            _ => self.abort(view, thread, path),
        }
    }

    /// Undoes the checkout, explains why on git's stderr, and terminates git.
    fn abort(&mut self, view: &RunView, thread: Pid, path: &Path) -> Answer {
        let index = self.all.iter().position(|checkout| checkout.thread == thread);
        if let Some(index) = index
            && let Some(Checkout { process, journal, .. }) = self.all.remove(index)
        {
            let outcome = if journal.undo(view) {
                "put back the files that it had changed"
            } else {
                "could not put back all the files that it had changed; see `git status`"
            };
            let why = if view.is_vetted(path) {
                "is guarded, and a run may only give it content that it had in the history from before the run"
            } else {
                "is not the run's to change"
            };
            let path = text::printable(&text::from_os(path));
            let message = format!("agsh: {path} {why}. agsh stopped git, and {outcome}. Do this outside the run.\n");
            write_to_stderr(&process, message);
            // git handles this signal as soon as its call returns, and removes its lock files.
            let _ = process.signal(Signal::SIGTERM);
        }
        Answer::Return(Err(Errno::EACCES))
    }
}

fn create(directory: &Directory, name: &std::ffi::OsStr, content: &Content) -> io::Result<()> {
    match content {
        Content::File { bytes, mode } => directory.create(name, bytes, Some(*mode)),
        Content::Link(target) => directory.link(name, target),
    }
}

/// Writes `message` to the stderr of `process`. The write runs on its own thread, since a full pipe would block the
/// thread that answers notifications.
fn write_to_stderr(process: &PidFd, message: String) {
    /// How long to wait for the write, so that the message appears before the output of whatever runs after git.
    const WRITE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(1);
    let Ok(stderr) = command::standard_error(process) else { return };
    let (sender, wait) = std::sync::mpsc::channel();
    let _ = std::thread::Builder::new().spawn(move || sender.send(File::from(stderr).write_all(message.as_bytes())));
    let _ = wait.recv_timeout(WRITE_TIMEOUT);
}

/// Returns the umask for a guarded file. It is git's umask, except that it always clears the write bit for others and
/// never clears the owner's bits.
fn umask_of(thread: Pid) -> u32 {
    let status = std::fs::read_to_string(format!("/proc/{thread}/status")).unwrap_or_default();
    let umask = status.lines().find_map(|line| u32::from_str_radix(line.strip_prefix("Umask:")?.trim(), 8).ok());
    (umask.unwrap_or(0o022) | 0o002) & 0o077
}
