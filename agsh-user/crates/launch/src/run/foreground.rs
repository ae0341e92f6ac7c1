//! Starts a run in the foreground, and relays signals and terminal I/O until it ends.

use std::io::{IsTerminal as _, stderr, stdin, stdout};
use std::os::fd::AsFd as _;
use std::process::ExitCode;

use agsh_base::exit_code::EXIT_FAILED;
use agsh_base::home::{Home, RUN_VARIABLE};
use agsh_base::output;
use agsh_ipc::control::{FromCaller, ToCaller};
use agsh_ipc::ending::Ending;
use agsh_sys::{memory, wire};
use anyhow::Context as _;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getpid};

use crate::broker_client::{BrokerClient, Ended};
use crate::run::client::{Launched, exit_code};
use crate::run::passed_over::PassedOver;
use crate::run::prepare::RunFlags;
use crate::run::start::start_run;
use crate::run::streams::Streams;
use crate::run::terminal::Terminal;
use crate::run::work::Work;

/// The signals that are forwarded to the command.
const FORWARDED: [Signal; 9] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
    Signal::SIGTSTP,
    Signal::SIGCONT,
];

/// After this quiet time, the memory that the start took is given back. A short run is over before that.
const TRIM_AFTER_MILLIS: u16 = 100;

/// Starts a run with this process's standard streams, waits for it to end, and returns its exit status.
pub fn run_in_foreground(flags: &RunFlags, work: &Work, broker: &dyn BrokerClient) -> ExitCode {
    ExitCode::from(supervise(flags, work, broker).unwrap_or_else(|error| {
        output::report(&error);
        EXIT_FAILED
    }))
}

fn supervise(flags: &RunFlags, work: &Work, broker: &dyn BrokerClient) -> anyhow::Result<u8> {
    let home = Home::from_env();
    let handles = (stdin(), stdout(), stderr());
    let stdio = [handles.0.as_fd(), handles.1.as_fd(), handles.2.as_fd()];
    // The caller's terminal is never passed into the run, so that the run can neither inject input into it nor keep it
    // open. The run gets a pty of its own instead.
    let on_terminal = stdio.map(|fd| fd.is_terminal());
    let mut launched = start_run(flags, work, &home, on_terminal.contains(&true), broker)?;

    let verdict = flags.verdict.prepare()?;
    let mut passed_over = PassedOver::find(&launched.sandbox.sealed, launched.sandbox.variable("PATH"));
    passed_over.warn_at_start(work, launched.sandbox.tier);

    let watched: SigSet = FORWARDED.into_iter().chain([Signal::SIGWINCH]).collect();
    watched.thread_block().context("cannot block signals")?;
    let signals = SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC).context("cannot watch for signals")?;
    let mut terminal = match launched.sandbox.pty_master.take() {
        Some(pty_master) => Some(Terminal::attach(pty_master, stdio, on_terminal)?),
        None => None,
    };
    if let Some(terminal) = terminal.as_mut().filter(|terminal| terminal.can_prompt())
        && std::env::var_os(RUN_VARIABLE).is_none()
        && let Some(attendance) = broker.attend(&home, launched.run())
    {
        terminal.show_requests(attendance, launched.manifest_file.take());
    }
    let streams = Streams::open(stdio, &launched.sandbox.sealed).context("cannot pass on the standard streams")?;
    let null = std::fs::File::open("/dev/null").context("cannot open /dev/null")?;
    let passed: [_; 3] =
        std::array::from_fn(|slot| if on_terminal[slot] { null.as_fd() } else { streams.for_run(slot) });
    launched.begin(work, &passed, on_terminal)?;

    let mut relay = Relay { launched: &launched, terminal: terminal.as_mut(), start_error: None, suspending: false };
    let ending = relay.run_until_end(&signals)?;
    let start_error = relay.start_error;
    drop(terminal);
    watched.thread_unblock().context("cannot unblock signals")?;

    if let Some(start_error) = start_error {
        output::print_error(&start_error);
    }
    let mut runs = vec![launched.run(), launched.sandbox.run];
    let limits = launched.sandbox.sealed.limits.clone();
    let is_observing = launched.sandbox.sealed.observing.is_some();
    let run = launched.run();
    runs.dedup();
    let servers = launched.server_runs();
    let record = launched.record.take();
    let ending = launched.finish(ending);
    streams.finish()?;
    broker.show_footer(
        &home,
        &Ended { runs, servers, limits, is_observing, ending, exit_code: exit_code(ending), passed_over },
    );
    if let Some(record) = record
        && on_terminal[2]
    {
        record.print_summary(&*broker.log_reader(&home));
    }
    verdict.map_or(Ok(exit_code(ending)), |verdict| verdict.give(&home, run, exit_code(ending), broker))
}

/// Relays signals and terminal I/O between the caller and the run.
struct Relay<'a, 'fd> {
    launched: &'a Launched,
    terminal: Option<&'a mut Terminal<'fd>>,
    /// Why the command did not start.
    start_error: Option<String>,
    /// A SIGTSTP has been forwarded, and the command has not stopped yet.
    suspending: bool,
}

impl Relay<'_, '_> {
    /// Relays until the run ends, and returns how it ended. Returns `None` if the worker was killed.
    fn run_until_end(&mut self, signals: &SignalFd) -> anyhow::Result<Option<Ending>> {
        let mut until_trim = Some(TRIM_AFTER_MILLIS);
        loop {
            let mut fds = vec![
                PollFd::new(self.launched.sandbox.control.as_fd(), PollFlags::POLLIN),
                PollFd::new(signals.as_fd(), PollFlags::POLLIN),
            ];
            if let Some(terminal) = &self.terminal {
                fds.extend(terminal.poll_fds());
            }
            let timeout = self.terminal.as_ref().and_then(|terminal| terminal.timeout_millis());
            let ready_count =
                wire::retry(|| poll(&mut fds, timeout.or(until_trim))).context("cannot wait for the run")?;
            if ready_count == 0 && until_trim.take().is_some() {
                memory::trim_heap();
            }
            let ready: Vec<_> = fds.iter().map(|fd| fd.any() != Some(false)).collect();
            if let Some(terminal) = &mut self.terminal {
                terminal.transfer(&ready[2..]);
            }
            if ready[1]
                && let Some(signal) = signals.read_signal()?
            {
                self.handle_signal(Signal::try_from(signal.ssi_signo.cast_signed())?);
            }
            if ready[0] {
                match wire::receive(&self.launched.sandbox.control) {
                    Ok(ToCaller::Stopped) => self.suspend()?,
                    Ok(ToCaller::NotStarted(message)) => self.start_error = Some(message),
                    Ok(ToCaller::Ended(ending)) => return Ok(Some(ending)),
                    Ok(ToCaller::Ready) | Err(_) => return Ok(None),
                }
            }
        }
    }

    fn handle_signal(&mut self, signal: Signal) {
        if signal == Signal::SIGWINCH {
            if let Some(terminal) = &mut self.terminal {
                terminal.resize();
            }
            return;
        }
        self.suspending |= signal == Signal::SIGTSTP;
        // If this fails the worker is gone, which the next poll shows.
        let _ = wire::send(&self.launched.sandbox.control, &FromCaller::Signal(signal as i32));
    }

    /// Handles a stop of the command. If the user asked for it, this process stops too, so that the user's shell
    /// regains the terminal. When this process continues, so does the command.
    fn suspend(&mut self) -> anyhow::Result<()> {
        // In raw mode Ctrl-Z reaches only the run's pty, so the rest of the caller's process group must be sent SIGTSTP
        // from here.
        let was_raw = self.terminal.as_mut().is_some_and(|terminal| terminal.release());
        let was_requested = std::mem::take(&mut self.suspending);
        if !was_requested && !was_raw {
            return Ok(());
        }
        let stop = SigSet::from(Signal::SIGTSTP);
        kill(if was_raw { Pid::from_raw(0) } else { getpid() }, Signal::SIGTSTP)?;
        // SIGTSTP is blocked for the signalfd. Unblocking it stops this process here, until it gets SIGCONT.
        stop.thread_unblock()?;
        stop.thread_block()?;
        self.handle_signal(Signal::SIGCONT);
        Ok(())
    }
}
