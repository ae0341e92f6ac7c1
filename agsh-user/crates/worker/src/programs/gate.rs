//! Holds the commands that need a person's approval or are refused, and hands out the tickets of approved ones.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use agsh_base::sync::lock;
use agsh_base::text;
use agsh_jobs::commands::Ticket;
use agsh_policy::command::name_of;
use agsh_sys::clock;
use agsh_sys::process::PidFd;
use nix::unistd::Pid;

/// Each held command has a thread.
const MAX_HELD: usize = 16;
/// How often a wait looks at what no other thread tells it of, such as a process that has ended.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A refusal waits only until it is logged. The broker gives up on a person before the longer time has passed.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);
const APPROVAL_TIMEOUT: Duration = Duration::from_secs(150);

#[derive(Default)]
pub(crate) struct Gate {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    last_id: u64,
    held: BTreeMap<u64, Held>,
    /// The serial number with which each held command has been let through.
    released: BTreeMap<u64, u32>,
    tickets: Vec<Ticket>,
    /// The tickets that cannot be used again, each with the process that has used it until that ends.
    used: BTreeMap<u32, Use>,
}

enum Use {
    Starting,
    Running(Pid, PidFd),
    Ended,
}

#[derive(Clone)]
pub(crate) struct Held {
    pub argv: Vec<String>,
    pub rule: usize,
    pub is_refused: bool,
    /// The process that tries to start the command, or else the worker's thread that does.
    pub starter: Pid,
    pub is_by_worker: bool,
}

/// Returns the words by which a command is shown and approved. A program that is called by another name than its file's
/// is shown by its path.
pub(super) fn words(program: &[u8], argv: &[Vec<u8>]) -> Vec<String> {
    let first = argv.first().map(Vec::as_slice).filter(|first| name_of(first) == name_of(program));
    [first.unwrap_or(program)].into_iter().chain(argv.iter().skip(1).map(Vec::as_slice)).map(text::from_bytes).collect()
}

/// A ticket for a bare name is for that program in any directory, as a shell would look it up.
fn is_for(ticket: &Ticket, argv: &[String]) -> bool {
    let Some(((approved, arguments), (program, rest))) = ticket.argv.split_first().zip(argv.split_first()) else {
        return false;
    };
    let is_program = approved == program || approved.as_bytes() == name_of(program.as_bytes());
    is_program && arguments == rest && clock::since_boot_nanos() < ticket.until_nanos
}

impl State {
    /// Returns the serial number for a process that starts `argv`, which is zero if its ticket can be used again.
    fn take_ticket(&mut self, argv: &[String]) -> Option<u32> {
        let unused =
            self.tickets.iter().filter(|ticket| !self.used.contains_key(&ticket.serial) && is_for(ticket, argv));
        let ticket = unused.min_by_key(|ticket| ticket.is_reusable)?;
        if ticket.is_reusable {
            return Some(0);
        }
        self.used.insert(ticket.serial, Use::Starting);
        Some(ticket.serial)
    }
}

impl Gate {
    pub(super) fn has_tickets(&self) -> bool {
        !lock(&self.state).tickets.is_empty()
    }

    pub(super) fn has_ticket_for(&self, argv: &[String]) -> bool {
        lock(&self.state).tickets.iter().any(|ticket| is_for(ticket, argv))
    }

    fn wait<'a>(&self, state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        self.changed.wait_timeout(state, POLL_INTERVAL).unwrap_or_else(PoisonError::into_inner).0
    }

    /// Like [`State::take_ticket`]. A `process` that already has this command's ticket or its `serial` needs no other,
    /// since a wrapper starts the real program with the same words.
    pub(super) fn take_ticket(&self, argv: &[String], process: Option<Pid>, serial: u32) -> Option<u32> {
        let mut state = lock(&self.state);
        let is_own = |ticket: &Ticket| match state.used.get(&ticket.serial) {
            Some(Use::Running(pid, first)) => (Some(*pid) == process || ticket.serial == serial) && !first.has_ended(),
            _ => false,
        };
        let has_same_arguments = |ticket: &Ticket| {
            let by_name = |first: &String| text::from_bytes(name_of(first.as_bytes()));
            ticket.argv.first().map(by_name) == argv.first().map(by_name) && ticket.argv.get(1..) == argv.get(1..)
        };
        if state.tickets.iter().any(|ticket| is_own(ticket) && has_same_arguments(ticket)) {
            return Some(0);
        }
        state.take_ticket(argv)
    }

    /// Notes which process has the ticket with this serial number, or that none has got it after all.
    pub(super) fn note_use(&self, serial: u32, process: Option<Pid>) {
        if serial != 0 {
            let running = process.and_then(|pid| Some(Use::Running(pid, PidFd::open(pid).ok()?)));
            lock(&self.state).used.insert(serial, running.unwrap_or(Use::Ended));
            self.changed.notify_all();
        }
    }

    /// Waits for the broker's word on a command, for as long as `is_wanted` holds. Returns the serial number of its
    /// ticket if it may start.
    pub(super) fn hold(&self, command: Held, is_wanted: &dyn Fn() -> bool) -> Option<u32> {
        let deadline = Instant::now() + if command.is_refused { REFUSAL_TIMEOUT } else { APPROVAL_TIMEOUT };
        let mut state = lock(&self.state);
        if state.held.len() >= MAX_HELD {
            return None;
        }
        state.last_id += 1;
        let id = state.last_id;
        state.held.insert(id, command);
        self.changed.notify_all();
        while state.held.contains_key(&id) && Instant::now() < deadline {
            drop(self.wait(state));
            let is_wanted = is_wanted();
            state = lock(&self.state);
            if !is_wanted {
                break;
            }
        }
        state.held.remove(&id);
        state.released.remove(&id)
    }

    /// Answers [`agsh_jobs::job::Job::ApproveCommands`].
    pub(crate) fn approve(&self, tickets: Vec<Ticket>) -> Vec<u64> {
        let mut state = lock(&self.state);
        state.tickets = tickets;
        for (id, command) in state.held.clone().into_iter().filter(|(_, command)| !command.is_refused) {
            if let Some(serial) = state.take_ticket(&command.argv) {
                state.held.remove(&id);
                state.released.insert(id, serial);
            }
        }
        self.changed.notify_all();
        state.held.keys().copied().collect()
    }

    pub(crate) fn refuse(&self, id: u64) {
        lock(&self.state).held.remove(&id);
        self.changed.notify_all();
    }

    /// Waits for the news of [`agsh_jobs::job::Job::WatchCommands`], until the broker `is_gone`.
    pub(crate) fn watch(
        &self,
        after: u64,
        known: &[u32],
        is_gone: impl Fn() -> bool,
    ) -> (Vec<u32>, Option<(u64, Held)>) {
        let mut state = lock(&self.state);
        loop {
            for used in state.used.values_mut().filter(|used| matches!(used, Use::Running(_, it) if it.has_ended())) {
                *used = Use::Ended;
            }
            let has_ended = |serial: &u32| matches!(state.used.get(serial), Some(Use::Ended));
            let ended: BTreeSet<_> = state.tickets.iter().map(|ticket| ticket.serial).filter(has_ended).collect();
            let held = state.held.range(after + 1..).next().map(|(&id, command)| (id, command.clone()));
            if held.is_some() || ended.iter().any(|serial| !known.contains(serial)) || is_gone() {
                return (ended.into_iter().collect(), held);
            }
            state = self.wait(state);
        }
    }
}
