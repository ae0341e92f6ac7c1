//! Tells git's threads from those of other programs. Any program can take git's name, so this only selects which calls
//! to examine, and is not a security check.

use std::os::unix::ffi::OsStrExt as _;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

/// How many threads of other programs are remembered, and for how long. A thread's id is not reused that soon.
const MAX_OTHERS: usize = 16;
const REMEMBERED_FOR: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(crate) struct Recognizer {
    others: Vec<(Pid, Instant)>,
}

impl Recognizer {
    /// Whether the thread's executable is named like git.
    pub(crate) fn is_git(&mut self, thread: Pid) -> bool {
        let now = Instant::now();
        self.others.retain(|(_, seen)| now - *seen < REMEMBERED_FOR);
        if self.others.iter().any(|(other, _)| *other == thread) {
            return false;
        }
        let program = std::fs::read_link(format!("/proc/{thread}/exe")).unwrap_or_default();
        let is_git = program.file_name().is_some_and(|name| name == "git" || name.as_bytes().starts_with(b"git-"));
        if !is_git && self.others.len() < MAX_OTHERS {
            self.others.push((thread, now));
        }
        is_git
    }

    pub(crate) fn note_exec(&mut self) {
        self.others.clear();
    }
}
