//! The loop that receives seccomp notifications and answers them.

use std::os::fd::{AsFd as _, OwnedFd};
use std::sync::Arc;

use agsh_sandbox::{CHECKOUT_FD, WorkerHandles};
use agsh_sys::command;
use agsh_sys::notify::{Answer, Listener};
use nix::errno::Errno;

use crate::commands::{Announcer, Commands};
use crate::git_guard::checker::GitWriteChecker;
use crate::git_guard::view::RunView;
use crate::programs::{ExecWatcher, Programs};

/// Answers the system calls that the seccomp filter stops. It must run on the worker's main thread.
pub(crate) struct NotifyServer {
    listener: Arc<Listener>,
    execs: ExecWatcher,
    /// `None` if the listener is only for programs.
    checker: Option<GitWriteChecker>,
    /// Occupies [`CHECKOUT_FD`]. If one of this thread's files got that number, the filter would stop the `close`, and
    /// the thread would wait for itself.
    _reserved: Option<OwnedFd>,
}

impl NotifyServer {
    /// `listener` is the notification fd of the sandbox's seccomp filter.
    pub(crate) fn new(
        listener: Listener,
        commands: Arc<Commands>,
        programs: Arc<Programs>,
        handles: &mut WorkerHandles,
    ) -> Self {
        let view = RunView::new(Arc::clone(&handles.rules), handles.unmounted_root.take());
        let reserved = command::duplicate_from(std::io::stdin().as_fd(), CHECKOUT_FD).ok();
        let listener = Arc::new(listener);
        Self {
            execs: ExecWatcher {
                programs,
                announcer: Announcer::start(commands, Arc::clone(&listener)).into(),
                listener: Arc::clone(&listener),
            },
            listener,
            checker: handles.vets_git.then(|| GitWriteChecker::new(view, std::mem::take(&mut handles.covered))),
            _reserved: reserved,
        }
    }

    /// Answers notifications, and returns only if the listener fails.
    pub(crate) fn serve(mut self) {
        loop {
            match self.listener.receive() {
                Ok(call) if [libc::SYS_execve, libc::SYS_execveat].contains(&call.number) => {
                    if let Some(checker) = &mut self.checker {
                        checker.recognizer.note_exec();
                    }
                    self.execs.on_exec(call);
                }
                Ok(call) => {
                    let answer = self.checker.as_mut().and_then(|checker| checker.handle(&call));
                    self.listener.answer(&call, answer.unwrap_or(Answer::Continue));
                }
                Err(Errno::ENOENT | Errno::EINTR) => {}
                Err(_) => return,
            }
        }
    }
}
