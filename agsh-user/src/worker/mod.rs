//! The worker: the first process of a run. It starts the run's command, does the verbs' work, and reaps.
//!
//! It lives inside the cage as the run's user, so the kernel checks its work too. It needs no service to
//! go on, and when it ends, the run ends.

mod background;
mod children;
mod ending;
mod environment;
mod exec;
mod files;
mod gate;
mod git_settings;
mod jobs;
pub mod messages;
mod output;
mod pace;
mod rules;
mod sockets;
mod sweep;
mod tree;
mod vetting;

use std::fs::File;
use std::os::fd::{AsFd as _, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::dir::Dir;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::pty::OpenptyResult;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::stat::{Mode, SFlag, fstat, umask};
use nix::unistd::{Pid, getpgid};

use self::background::Background;
pub use self::children::Duties;
use self::children::{Children, Command, Status};
pub use self::ending::{Parent, record_ending};
pub use self::files::unfinished::Finisher;
use self::files::unfinished::{CloseOnDrop, Steps};
use self::messages::{EXIT_FAILED, Ending, FromCaller, Reason, Start, ToCaller};
pub use self::rules::Rules;
pub use self::sockets::Gateway;
use self::sockets::Sockets;
use self::vetting::Desk;
pub use self::vetting::{Covered, add_stops};
use crate::enforcer::messages::{RunId, Tier};
use crate::error::{Doing as _, Error, Result};
use crate::policy::Limits;
use crate::sys::notify::Listener;
use crate::sys::seccomp::Filter;
use crate::sys::spawn::Place;
use crate::{sys, wire};

/// All that a worker has from before it was confined.
pub struct Inheritance {
    pub run: RunId,
    pub rules: Arc<Rules>,
    pub tier: Tier,
    /// The line to the caller.
    pub control: UnixStream,
    /// Where the broker connects.
    pub listener: UnixListener,
    pub ending: File,
    pub terminal: Option<OpenptyResult>,
    /// `/proc`, which the manifest need not grant.
    pub processes: Option<Dir>,
    pub duties: Option<Duties>,
    /// Where the calls that [`add_stops`] names wait.
    pub stopped_calls: Option<Listener>,
    /// For every thread and process of the run but the thread that answers those calls.
    pub supervisor_filter: Option<Filter>,
    /// In the Landlock tier, the root as it is without the run's own mounts.
    pub unmounted_root: Option<OwnedFd>,
    pub covered: Vec<Covered>,
    pub gateway: Option<Gateway>,
    pub parent: Option<Parent>,
}

/// What jobs share.
struct Worker {
    children: Children,
    sockets: Sockets,
    background: Background,
    steps: Steps,
    rules: Arc<Rules>,
}

impl Worker {
    fn limits(&self) -> &Limits {
        &self.rules.limits
    }
}

/// Serves the run until it ends, and then exits the process.
pub fn serve(mut inheritance: Inheritance) -> ! {
    // Every thread inherits this, so no signal from the run's terminal can stop or end the worker.
    let _ = SigSet::all().thread_block();
    // This thread alone may write vetted files, so it does nothing else. All others come from the supervisor.
    let (root, covered) = (inheritance.unmounted_root.take(), std::mem::take(&mut inheritance.covered));
    let desk = inheritance
        .stopped_calls
        .take()
        .map(|listener| Desk::new(listener, Arc::clone(&inheritance.rules), root, covered));
    let supervisor = std::thread::Builder::new().spawn(move || {
        let _ = catch_unwind(AssertUnwindSafe(|| finish(inheritance)));
        std::process::exit(EXIT_FAILED.into())
    });
    match (supervisor, desk) {
        (Ok(_), Some(desk)) => desk.serve(),
        // It ends the process.
        (Ok(supervisor), None) => drop(supervisor.join()),
        (Err(_), _) => {}
    }
    std::process::exit(EXIT_FAILED.into())
}

/// A run that has been given its command.
struct Begun {
    worker: Arc<Worker>,
    start: Start,
    stdio: Vec<OwnedFd>,
    terminal: Option<OwnedFd>,
    signals: SignalFd,
    deadline: Option<Instant>,
}

fn finish(mut run: Inheritance) -> ! {
    let ending = match begin(&mut run) {
        Ok(Some(begun)) => {
            let worker = Arc::clone(&begun.worker);
            // The ending is recorded before the run's processes are killed.
            let _sweep = worker.children.end_on_drop();
            let _writes = CloseOnDrop(&worker.steps);
            conclude(&run, supervise(&run, begun))
        }
        Ok(None) => conclude(&run, Ok(Ending::NEVER_BEGUN)),
        Err(error) => conclude(&run, Err(error)),
    };
    let _ = wire::send(&run.control, &ToCaller::Ended(ending));
    std::process::exit(0)
}

fn conclude(run: &Inheritance, noticed: Result<Ending>) -> Ending {
    let mut ending = noticed.unwrap_or_else(|Error(message)| {
        let _ = wire::send(&run.control, &ToCaller::NotStarted(message));
        Ending { reason: Reason::Failed, exit_code: Some(EXIT_FAILED.into()) }
    });
    if let Some(parent) = &run.parent {
        ending = parent.explain(ending);
    }
    record_ending(&run.ending, ending);
    ending
}

/// Returns `None` if the caller has gone without giving a command.
fn begin(run: &mut Inheritance) -> Result<Option<Begun>> {
    run.supervisor_filter.iter().try_for_each(Filter::install).doing("install the seccomp filter")?;
    let deadline =
        run.rules.limits.wall_time_secs.and_then(|secs| Instant::now().checked_add(Duration::from_secs(secs)));
    let watched: SigSet = [Signal::SIGCHLD, Signal::SIGTERM].into_iter().collect();
    let signals = SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC).doing("watch for signals")?;

    let (master, terminal) = run.terminal.take().map(|pty| (pty.master, pty.slave)).unzip();
    let (steps, finisher) = Steps::new().doing("make a line to the caller")?;
    let fds: Vec<_> = [finisher.as_fd()].into_iter().chain(master.as_ref().map(OwnedFd::as_fd)).collect();
    if wire::send_with(&run.control, &ToCaller::Ready, &fds).is_err() {
        return Ok(None);
    }
    drop((finisher, master));
    let Ok((FromCaller::Start(mut start), stdio)) = wire::receive_with(&run.control) else { return Ok(None) };
    umask(Mode::from_bits_truncate(start.umask));
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).doing("read the limit on descriptors")?;
    setrlimit(Resource::RLIMIT_NOFILE, start.open_files.min(most), most).doing("set the limit on descriptors")?;

    git_settings::add_to(&mut start.env, &run.rules);
    let processes = run.processes.take().ok_or_else(|| Error("the worker has no /proc".into()))?;
    let worker = Arc::new(Worker {
        children: Children::new(run.run, &start.env, processes, run.duties.take()),
        background: Background::default(),
        steps,
        sockets: Sockets::default(),
        rules: Arc::clone(&run.rules),
    });
    Ok(Some(Begun { worker, start, stdio, terminal, signals, deadline }))
}

fn supervise(run: &Inheritance, Begun { worker, start, stdio, terminal, signals, deadline }: Begun) -> Result<Ending> {
    let ended = |reason| Ok(Ending { reason, exit_code: None });
    let command = match start_command(&worker, run, &start, stdio, terminal.as_ref())? {
        Ok(command) => command,
        Err(exit_code) => return Ok(Ending { reason: Reason::Failed, exit_code: Some(exit_code.into()) }),
    };

    loop {
        let desk = run.gateway.as_ref().map_or(&run.listener, |gateway| &gateway.desk);
        let parent = run.parent.as_ref().map_or(run.control.as_fd(), |parent| parent.worker.as_fd());
        let mut fds = [signals.as_fd(), run.control.as_fd(), run.listener.as_fd(), desk.as_fd(), parent]
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        if !wait(&mut fds, deadline)? {
            return ended(Reason::WallTime);
        }
        let [signalled, called, dialled, asked, orphaned] = fds.map(|fd| fd.any() != Some(false));
        if orphaned && run.parent.is_some() {
            return ended(Reason::Killed);
        }
        if signalled {
            let signal = signals.read_signal().doing("read a signal")?.map(|info| info.ssi_signo.cast_signed());
            // The bpf tier kills a run from outside its PID namespace, and never asks.
            if signal == Some(libc::SIGTERM) && run.tier == Tier::Landlock {
                return ended(Reason::Killed);
            }
            match children::reap(command) {
                Some(Status::Ended(code)) => return Ok(Ending { reason: Reason::Exited, exit_code: Some(code) }),
                Some(Status::Stopped) => wire::send(&run.control, &ToCaller::Stopped).doing("tell the caller")?,
                None => {}
            }
        }
        if called {
            match wire::receive(&run.control) {
                Ok(FromCaller::Signal(signal)) => forward(signal, command),
                Ok(FromCaller::Kill) => return ended(Reason::Killed),
                Ok(FromCaller::Start(_)) | Err(_) => return ended(Reason::ClientGone),
            }
        }
        run.gateway.iter().filter(|_| asked).for_each(Gateway::lend);
        if dialled && let Ok((broker, _)) = run.listener.accept() {
            jobs::serve(&worker, broker);
        }
    }
}

/// Returns false if the deadline came first.
fn wait(fds: &mut [PollFd<'_>], deadline: Option<Instant>) -> Result<bool> {
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if left == Some(Duration::ZERO) {
            return Ok(false);
        }
        let rounded_up = |left| PollTimeout::try_from(left + Duration::from_millis(1)).unwrap_or(PollTimeout::MAX);
        if wire::retry(|| poll(fds, left.map_or(PollTimeout::NONE, rounded_up))).doing("wait")? > 0 {
            return Ok(true);
        }
    }
}

/// Starts the run's own command, if it has one. A command that does not start gives an exit status.
fn start_command(
    worker: &Worker,
    run: &Inheritance,
    start: &Start,
    stdio: Vec<OwnedFd>,
    terminal: Option<&OwnedFd>,
) -> Result<Result<Option<Pid>, u8>> {
    if start.argv.is_empty() {
        return Ok(Ok(None));
    }
    let stdio: [OwnedFd; 3] = stdio.try_into().map_err(|_| Error("the caller sent no standard descriptors".into()))?;
    // A directory from outside would be a way into the host's own mounts.
    if stdio.iter().any(|fd| fstat(fd).is_ok_and(|stat| stat.st_mode & SFlag::S_IFMT.bits() == SFlag::S_IFDIR.bits())) {
        return Err(Error("standard input, output and error cannot be directories".into()));
    }
    // The worker leads the session and the command does not, so that Ctrl-Z can stop the command.
    terminal
        .map(|terminal| sys::terminal::take_control(terminal.as_fd()))
        .transpose()
        .doing("take the run's terminal")?;
    let stdio =
        std::array::from_fn(|slot| terminal.filter(|_| start.on_terminal[slot]).unwrap_or(&stdio[slot]).as_fd());
    let place = Place::Group(terminal.map(OwnedFd::as_fd));
    match worker.children.start(&Command { argv: &start.argv, cwd: &run.rules.workspace, stdio, place }) {
        Ok(pid) => Ok(Ok(Some(pid))),
        Err(failure) => {
            wire::send(&run.control, &ToCaller::NotStarted(failure.message)).doing("tell the caller")?;
            Ok(Err(failure.exit_code))
        }
    }
}

fn forward(signal: i32, command: Option<Pid>) {
    let Some((signal, command)) = Signal::try_from(signal).ok().zip(command) else { return };
    // The command may have left the group that it started in.
    let _ = if getpgid(Some(command)) == Ok(command) { killpg(command, signal) } else { kill(command, signal) };
}
