//! The loop that receives seccomp notifications and answers them.

use std::os::fd::{AsFd as _, OwnedFd};
use std::sync::Arc;

use agsh_ipc::rules::Rules;
use agsh_sandbox::{CHECKOUT_FD, Covered};
use agsh_sys::command;
use agsh_sys::notify::{Answer, Listener};
use nix::errno::Errno;

use crate::commands::{Announcer, Commands};
use crate::git_guard::checker::GitWriteChecker;
use crate::git_guard::request::Request;
use crate::git_guard::view::RunView;

/// Answers the system calls that the seccomp filter stops. It must run on the worker's main thread.
pub(crate) struct NotifyServer {
    listener: Arc<Listener>,
    announcer: Announcer,
    checker: GitWriteChecker,
    /// Occupies [`CHECKOUT_FD`]. If one of this thread's files got that number, the filter would stop the `close`, and
    /// the thread would wait for itself.
    _reserved: Option<OwnedFd>,
}

impl NotifyServer {
    /// `listener` is the notification fd of the sandbox's seccomp filter.
    pub(crate) fn new(
        listener: Listener,
        commands: Arc<Commands>,
        rules: Arc<Rules>,
        unmounted_root: Option<OwnedFd>,
        covered: Vec<Covered>,
    ) -> Self {
        let reserved = command::duplicate_from(std::io::stdin().as_fd(), CHECKOUT_FD).ok();
        let listener = Arc::new(listener);
        Self {
            announcer: Announcer::start(commands, Arc::clone(&listener)),
            listener,
            checker: GitWriteChecker::new(RunView::new(rules, unmounted_root), covered),
            _reserved: reserved,
        }
    }

    /// Answers notifications, and returns only if the listener fails.
    pub(crate) fn serve(mut self) {
        loop {
            match self.listener.receive() {
                Ok(call) if call.number == libc::SYS_execve => self.announcer.on_execve(call),
                Ok(call) => {
                    let answer = Request::of(&call).and_then(|request| self.checker.handle(call.thread, request));
                    self.listener.answer(&call, answer.unwrap_or(Answer::Continue));
                }
                Err(Errno::ENOENT | Errno::EINTR) => {}
                Err(_) => return,
            }
        }
    }
}
