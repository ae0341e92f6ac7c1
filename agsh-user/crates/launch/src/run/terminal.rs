//! Copies data between the caller's terminal and the run's pty.

use std::os::fd::{AsFd as _, BorrowedFd, OwnedFd};

use agsh_sys::terminal::copy_size;
use anyhow::Context as _;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::termios::{OutputFlags, SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use nix::unistd::{getpgrp, read, tcgetpgrp, write};

/// A shell sends no signal when it brings a running job to the foreground, so a background job polls at this interval.
const FOREGROUND_CHECK_MILLIS: u16 = 200;
const CHUNK_BYTES: usize = 16 << 10;
/// Bounds the final drain of the pty, in case something in the run is still writing. It is more than a pty can buffer.
const LAST_OUTPUT_BYTES: usize = 1 << 20;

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
    /// The terminal's original settings, while it is in raw mode.
    saved_settings: Option<Termios>,
    /// Input that has been read from the terminal and not yet written to the pty.
    pending_input: Vec<u8>,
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
            saved_settings: None,
            pending_input: Vec::new(),
        };
        terminal.resize();
        terminal.enter_raw_mode();
        Ok(terminal)
    }

    pub(crate) fn resize(&self) {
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
        for _ in 0..LAST_OUTPUT_BYTES / 1024 {
            if !self.copy_output() {
                break;
            }
        }
        let saved_settings = self.saved_settings.take();
        let (Some(input), Some(saved_settings)) = (self.input, saved_settings) else { return false };
        let _ = tcsetattr(input, SetArg::TCSADRAIN, &saved_settings);
        true
    }

    /// Returns the fds to poll. [`Self::transfer`] expects their readiness in the same order.
    pub(crate) fn poll_fds(&self) -> Vec<PollFd<'_>> {
        let Some(pty_master) = &self.pty_master else { return Vec::new() };
        let to_master = if self.pending_input.is_empty() { PollFlags::empty() } else { PollFlags::POLLOUT };
        let mut fds = vec![PollFd::new(pty_master.as_fd(), PollFlags::POLLIN | to_master)];
        // Read more input only once the run has taken the last, for backpressure.
        if let Some(input) = self.input
            && self.saved_settings.is_some()
            && self.pending_input.is_empty()
        {
            fds.push(PollFd::new(input, PollFlags::POLLIN));
        }
        fds
    }

    pub(crate) fn timeout_millis(&self) -> Option<u16> {
        (self.input.is_some() && self.saved_settings.is_none()).then_some(FOREGROUND_CHECK_MILLIS)
    }

    pub(crate) fn transfer(&mut self, ready: &[bool]) {
        self.enter_raw_mode();
        if let Some(input) = self.input
            && ready.get(1) == Some(&true)
        {
            let mut chunk = [0; CHUNK_BYTES];
            match read(input, &mut chunk) {
                Ok(len @ 1..) => self.pending_input.extend(&chunk[..len]),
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
    }

    /// Copies one chunk of the run's output to the terminal, and returns whether there was any.
    fn copy_output(&mut self) -> bool {
        let mut chunk = [0; CHUNK_BYTES];
        let mut rest = match self.pty_master.as_ref().map(|pty_master| read(pty_master, &mut chunk)) {
            Some(Ok(len @ 1..)) => &chunk[..len],
            Some(Err(Errno::EINTR | Errno::EAGAIN)) => return false,
            _ => {
                self.pty_master = None;
                return false;
            }
        };
        while !rest.is_empty() {
            match write(self.output, rest) {
                Ok(len) => rest = &rest[len..],
                Err(Errno::EINTR | Errno::EAGAIN) => {
                    let _ = poll(&mut [PollFd::new(self.output, PollFlags::POLLOUT)], PollTimeout::NONE);
                }
                Err(_) => break,
            }
        }
        true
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
