//! Copies data between the caller's terminal and the run's pty.

use std::os::fd::{AsFd as _, BorrowedFd, OwnedFd};

use agsh_project::amend::ManifestFile;
use agsh_sys::terminal::{copy_size, size};
use anyhow::Context as _;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::libc::{S_IFIFO, S_IFMT, S_IFSOCK};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::fstat;
use nix::sys::termios::{OutputFlags, SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use nix::unistd::{getpgrp, read, tcgetpgrp, write};

use crate::prompt::Attendance;
use crate::prompt::state::Prompt;

/// A shell sends no signal when it brings a running job to the foreground, so a background job polls at this interval.
const FOREGROUND_CHECK_MILLIS: u16 = 200;
const CHUNK_BYTES: usize = 16 << 10;
/// Bounds the final drain of the pty, in case something in the run is still writing. It is more than a pty can buffer.
const LAST_OUTPUT_BYTES: usize = 1 << 20;
/// How much of the run's output is kept back while a prompt is shown. After that the run waits.
const MAX_WITHHELD_BYTES: usize = 4 << 20;

pub(crate) struct Terminal<'a> {
    /// The run's pty. It is `None` once either side has hung up.
    pty_master: Option<OwnedFd>,
    /// The caller's terminal, to which the run's output is written.
    output: BorrowedFd<'a>,
    /// Standard input, if it is a terminal.
    input: Option<BorrowedFd<'a>>,
    /// Whether standard input and output are both the terminal. Otherwise the run is part of a pipeline and shares the
    /// terminal, so the terminal's output processing (newline translation) must stay on.
    is_exclusive: bool,
    /// Whether the run's output goes to another program, which may write it to the terminal at any time.
    is_piped: bool,
    /// The terminal's original settings, while it is in raw mode.
    saved_settings: Option<Termios>,
    /// Input that has been read from the terminal and not yet written to the pty.
    pending_input: Vec<u8>,
    /// Set if the person at the terminal answers the run's requests.
    prompt: Option<Prompt>,
    /// The run's output since the prompt appeared. Passing it on would let the run draw over the prompt.
    withheld: Vec<u8>,
}

impl<'a> Terminal<'a> {
    pub(crate) fn attach(
        pty_master: OwnedFd,
        stdio: [BorrowedFd<'a>; 3],
        on_terminal: [bool; 3],
    ) -> anyhow::Result<Self> {
        let output = [1, 2, 0]
            .into_iter()
            .find(|&slot| on_terminal[slot])
            .map(|slot| stdio[slot])
            .context("there is no terminal")?;
        let input = on_terminal[0].then_some(stdio[0]);
        let is_exclusive = on_terminal[0] && on_terminal[1];
        // Copy the terminal's settings only in the foreground. In the background they belong to another job, such as
        // the shell's line editor.
        let mut settings = tcgetattr(if is_foreground(output) { output } else { pty_master.as_fd() })
            .context("cannot read the terminal's settings")?;
        if !is_exclusive {
            settings.output_flags.remove(OutputFlags::OPOST);
        }
        tcsetattr(&pty_master, SetArg::TCSANOW, &settings).context("cannot set up the run's terminal")?;
        fcntl(&pty_master, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).context("cannot set up the run's terminal")?;
        let mut terminal = Self {
            pty_master: Some(pty_master),
            output,
            input,
            is_exclusive,
            is_piped: stdio[1..].iter().copied().any(is_pipe_or_socket),
            saved_settings: None,
            pending_input: Vec::new(),
            prompt: None,
            withheld: Vec::new(),
        };
        terminal.resize();
        terminal.enter_raw_mode();
        Ok(terminal)
    }

    /// Whether a person can be asked here. Through a pipeline, the run could draw over the prompt.
    pub(crate) fn can_prompt(&self) -> bool {
        self.input.is_some() && !self.is_piped && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
    }

    pub(crate) fn show_requests(&mut self, attendance: Attendance, manifest: Option<ManifestFile>) {
        self.prompt = Some(Prompt::new(attendance, manifest, size(self.output).unwrap_or_default()));
    }

    pub(crate) fn resize(&mut self) {
        if let Some(prompt) = &mut self.prompt {
            prompt.resize(size(self.output).unwrap_or_default());
        }
        if let Some(pty_master) = &self.pty_master {
            let _ = copy_size(self.output, pty_master.as_fd());
        }
    }

    /// Puts the terminal in raw mode, unless it already is or this process is in the background.
    fn enter_raw_mode(&mut self) {
        let Some(input) = self.input else { return };
        if self.saved_settings.is_some() || !is_foreground(input) {
            return;
        }
        let Ok(saved_settings) = tcgetattr(input) else {
            self.input = None;
            return;
        };
        let mut raw = saved_settings.clone();
        cfmakeraw(&mut raw);
        if !self.is_exclusive {
            raw.output_flags = saved_settings.output_flags;
        }
        let _ = tcsetattr(input, SetArg::TCSADRAIN, &raw);
        self.saved_settings = Some(saved_settings);
        self.resize();
    }

    /// Drains the run's output and restores the terminal's settings. Returns whether the terminal was in raw mode.
    pub(crate) fn release(&mut self) -> bool {
        self.update_prompt(Prompt::hide);
        self.drain_output();
        let saved_settings = self.saved_settings.take();
        let (Some(input), Some(saved_settings)) = (self.input, saved_settings) else { return false };
        let _ = tcsetattr(input, SetArg::TCSADRAIN, &saved_settings);
        true
    }

    /// Returns the fds to poll. [`Self::transfer`] expects their readiness in the same order.
    pub(crate) fn poll_fds(&self) -> Vec<PollFd<'_>> {
        let Some(pty_master) = &self.pty_master else { return Vec::new() };
        let to_master = if self.pending_input.is_empty() { PollFlags::empty() } else { PollFlags::POLLOUT };
        let from_master = if self.withheld.len() < MAX_WITHHELD_BYTES { PollFlags::POLLIN } else { PollFlags::empty() };
        let mut fds = vec![PollFd::new(pty_master.as_fd(), from_master | to_master)];
        if let Some(input) = self.input_to_read() {
            fds.push(PollFd::new(input, PollFlags::POLLIN));
        }
        fds.extend(self.prompt.iter().map(|prompt| PollFd::new(prompt.changed(), PollFlags::POLLIN)));
        fds
    }

    /// More input is read only once the run has taken the last, for backpressure. But a prompt reads all, or a run could
    /// keep keys that were typed ahead waiting until they count as an answer.
    fn input_to_read(&self) -> Option<BorrowedFd<'a>> {
        self.input.filter(|_| self.saved_settings.is_some() && (self.pending_input.is_empty() || self.is_prompting()))
    }

    fn is_prompting(&self) -> bool {
        self.prompt.as_ref().is_some_and(Prompt::is_shown)
    }

    pub(crate) fn timeout_millis(&self) -> Option<u16> {
        if self.input.is_some() && self.saved_settings.is_none() {
            return Some(FOREGROUND_CHECK_MILLIS);
        }
        let timeout = self.prompt.as_ref()?.timeout()?;
        Some(timeout.as_millis().try_into().unwrap_or(u16::MAX).saturating_add(1))
    }

    pub(crate) fn transfer(&mut self, ready: &[bool]) {
        if let Some(input) = self.input_to_read()
            && ready.get(1) == Some(&true)
        {
            let mut chunk = [0; CHUNK_BYTES];
            match read(input, &mut chunk) {
                Ok(len @ 1..) => {
                    let is_for_run = self.prompt.as_mut().is_none_or(|prompt| prompt.take_input(&chunk[..len]));
                    if is_for_run && self.pending_input.len() < MAX_WITHHELD_BYTES {
                        self.pending_input.extend(&chunk[..len]);
                    }
                }
                Err(Errno::EINTR | Errno::EAGAIN) => {}
                // The caller's terminal has hung up. Closing the master passes the hangup on to the run.
                _ => self.pty_master = None,
            }
        }
        if let Some(pty_master) = &self.pty_master
            && !self.pending_input.is_empty()
            && let Ok(len) = write(pty_master, &self.pending_input)
        {
            self.pending_input.drain(..len);
        }
        if ready.first() == Some(&true) {
            self.copy_output();
        }
        self.enter_raw_mode();
        let Some(prompt) = &mut self.prompt else { return };
        prompt.take_changes();
        if self.saved_settings.is_some() {
            // A drained pty is most likely between two of the program's control sequences.
            if prompt.has_question() && !prompt.is_shown() {
                self.drain_output();
            }
            self.update_prompt(Prompt::draw);
        }
    }

    /// Writes what `change` returns. If the prompt is then gone, the output that it kept back follows.
    fn update_prompt(&mut self, change: fn(&mut Prompt) -> String) {
        let Some(prompt) = &mut self.prompt else { return };
        write_all(self.output, change(prompt).as_bytes());
        if !prompt.is_shown() {
            for chunk in std::mem::take(&mut self.withheld).chunks(CHUNK_BYTES) {
                prompt.screen.follow(chunk);
                write_all(self.output, chunk);
            }
        }
    }

    fn drain_output(&mut self) {
        for _ in 0..LAST_OUTPUT_BYTES / 1024 {
            if !self.copy_output() {
                break;
            }
        }
    }

    /// Copies one chunk of the run's output to the terminal, and returns whether there was any.
    fn copy_output(&mut self) -> bool {
        let mut chunk = [0; CHUNK_BYTES];
        let output = match self.pty_master.as_ref().map(|pty_master| read(pty_master, &mut chunk)) {
            Some(Ok(len @ 1..)) => &chunk[..len],
            Some(Err(Errno::EINTR | Errno::EAGAIN)) => return false,
            _ => {
                self.pty_master = None;
                return false;
            }
        };
        match &mut self.prompt {
            Some(prompt) if prompt.is_shown() => self.withheld.extend(output),
            prompt => {
                write_all(self.output, output);
                if let Some(prompt) = prompt {
                    prompt.screen.follow(output);
                }
            }
        }
        true
    }
}

fn is_pipe_or_socket(stream: BorrowedFd<'_>) -> bool {
    fstat(stream).is_ok_and(|file| matches!(file.st_mode & S_IFMT, S_IFIFO | S_IFSOCK))
}

fn write_all(terminal: BorrowedFd<'_>, mut rest: &[u8]) {
    while !rest.is_empty() {
        match write(terminal, rest) {
            Ok(len) => rest = &rest[len..],
            Err(Errno::EINTR | Errno::EAGAIN) => {
                let _ = poll(&mut [PollFd::new(terminal, PollFlags::POLLOUT)], PollTimeout::NONE);
            }
            Err(_) => break,
        }
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        self.release();
    }
}

/// Whether this process is in the terminal's foreground process group. Job control applies only to the controlling
/// terminal, so any other counts as foreground.
fn is_foreground(terminal: BorrowedFd<'_>) -> bool {
    tcgetpgrp(terminal).map_or(true, |group| group == getpgrp())
}
