//! Joins the caller's terminal to the run's own.

use std::os::fd::{AsFd as _, BorrowedFd, OwnedFd};

use agsh_sys::terminal::copy_size;
use anyhow::Context as _;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::termios::{OutputFlags, SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use nix::unistd::{getpgrp, read, tcgetpgrp, write};

/// A shell gives no signal when it brings a running job to the foreground, so a background job has to look.
const FOREGROUND_CHECK_MILLIS: u16 = 200;
const CHUNK_BYTES: usize = 16 << 10;
/// More than a pty holds. It bounds the last read if something in the run is still writing.
const LAST_OUTPUT_BYTES: usize = 1 << 20;

pub(crate) struct Terminal<'a> {
    /// `None` once either side has hung up.
    master: Option<OwnedFd>,
    screen: BorrowedFd<'a>,
    /// Standard input, if it is a terminal.
    keyboard: Option<BorrowedFd<'a>>,
    /// Whether the run has the screen to itself. In a pipeline it shares it, and leaves its line ends alone.
    owns_screen: bool,
    /// The keyboard's settings, while it is raw.
    saved: Option<Termios>,
    /// Typed, and not yet taken by the run.
    typed: Vec<u8>,
}

impl<'a> Terminal<'a> {
    pub(crate) fn attach(master: OwnedFd, stdio: [BorrowedFd<'a>; 3], on_terminal: [bool; 3]) -> anyhow::Result<Self> {
        let screen = [1, 2, 0]
            .into_iter()
            .find(|&slot| on_terminal[slot])
            .map(|slot| stdio[slot])
            .context("there is no terminal")?;
        let (keyboard, owns_screen) = (on_terminal[0].then_some(stdio[0]), on_terminal[0] && on_terminal[1]);
        // In the background, the terminal has the settings of whatever is in the foreground.
        let mut settings = tcgetattr(if is_foreground(screen) { screen } else { master.as_fd() })
            .context("cannot read the terminal's settings")?;
        if !owns_screen {
            settings.output_flags.remove(OutputFlags::OPOST);
        }
        tcsetattr(&master, SetArg::TCSANOW, &settings).context("cannot set up the run's terminal")?;
        fcntl(&master, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).context("cannot set up the run's terminal")?;
        let mut terminal = Self { master: Some(master), screen, keyboard, owns_screen, saved: None, typed: Vec::new() };
        terminal.resize();
        terminal.take_keyboard();
        Ok(terminal)
    }

    pub(crate) fn resize(&self) {
        if let Some(master) = &self.master {
            let _ = copy_size(self.screen, master.as_fd());
        }
    }

    fn take_keyboard(&mut self) {
        let Some(keyboard) = self.keyboard.filter(|&keyboard| self.saved.is_none() && is_foreground(keyboard)) else {
            return;
        };
        let Ok(saved) = tcgetattr(keyboard) else { return self.keyboard = None };
        let mut raw = saved.clone();
        cfmakeraw(&mut raw);
        if !self.owns_screen {
            raw.output_flags = saved.output_flags;
        }
        let _ = tcsetattr(keyboard, SetArg::TCSADRAIN, &raw);
        self.saved = Some(saved);
        self.resize();
    }

    /// Shows what the run has written, and gives the keyboard back. Returns whether it had it.
    pub(crate) fn release(&mut self) -> bool {
        for _ in 0..LAST_OUTPUT_BYTES / 1024 {
            if !self.show() {
                break;
            }
        }
        let restored = self
            .keyboard
            .zip(self.saved.take())
            .map(|(keyboard, saved)| tcsetattr(keyboard, SetArg::TCSADRAIN, &saved));
        restored.is_some()
    }

    /// What to poll for. [`Self::carry`] takes the answers in the same order.
    pub(crate) fn interests(&self) -> Vec<PollFd<'_>> {
        let Some(master) = &self.master else { return Vec::new() };
        let to_master = if self.typed.is_empty() { PollFlags::empty() } else { PollFlags::POLLOUT };
        let keyboard = self.keyboard.filter(|_| self.saved.is_some() && self.typed.is_empty());
        let keyboard = keyboard.map(|keyboard| PollFd::new(keyboard, PollFlags::POLLIN));
        [PollFd::new(master.as_fd(), PollFlags::POLLIN | to_master)].into_iter().chain(keyboard).collect()
    }

    pub(crate) fn timeout_millis(&self) -> Option<u16> {
        (self.keyboard.is_some() && self.saved.is_none()).then_some(FOREGROUND_CHECK_MILLIS)
    }

    pub(crate) fn carry(&mut self, ready: &[bool]) {
        self.take_keyboard();
        if let Some(keyboard) = self.keyboard.filter(|_| ready.get(1) == Some(&true)) {
            let mut chunk = [0; CHUNK_BYTES];
            match read(keyboard, &mut chunk) {
                Ok(len @ 1..) => self.typed.extend(&chunk[..len]),
                Err(Errno::EINTR | Errno::EAGAIN) => {}
                // Closing the master hangs the run's terminal up in turn.
                _ => self.master = None,
            }
        }
        if let Some(Ok(len)) =
            self.master.as_ref().filter(|_| !self.typed.is_empty()).map(|master| write(master, &self.typed))
        {
            self.typed.drain(..len);
        }
        if ready.first() == Some(&true) {
            self.show();
        }
    }

    /// Copies one piece of output to the screen, and returns whether there was any.
    fn show(&mut self) -> bool {
        let mut chunk = [0; CHUNK_BYTES];
        let mut rest = match self.master.as_ref().map(|master| read(master, &mut chunk)) {
            Some(Ok(len @ 1..)) => &chunk[..len],
            Some(Err(Errno::EINTR | Errno::EAGAIN)) => return false,
            _ => {
                self.master = None;
                return false;
            }
        };
        while !rest.is_empty() {
            match write(self.screen, rest) {
                Ok(len) => rest = &rest[len..],
                Err(Errno::EINTR | Errno::EAGAIN) => {
                    let _ = poll(&mut [PollFd::new(self.screen, PollFlags::POLLOUT)], PollTimeout::NONE);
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

/// A terminal that is not this process's controlling one has no background.
fn is_foreground(terminal: BorrowedFd<'_>) -> bool {
    tcgetpgrp(terminal).map_or(true, |group| group == getpgrp())
}
