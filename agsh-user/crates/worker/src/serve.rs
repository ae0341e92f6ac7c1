//! Starts the run's command, and serves the run until it ends.

use std::collections::BTreeMap;
use std::os::fd::{AsFd as _, OwnedFd};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use agsh_base::error::{Context as _, Error, Result};
use agsh_base::exit_code::EXIT_FAILED;
use agsh_ipc::control::{FromCaller, Start, ToCaller};
use agsh_ipc::ending::{Ending, Reason, record_ending};
use agsh_ipc::run::Tier;
use agsh_jobs::unfinished::{CloseOnDrop, StepAnnouncer};
use agsh_sandbox::WorkerHandles;
use agsh_sys::spawn::Place;
use agsh_sys::{terminal, wire};
use nix::poll::{PollFd, PollFlags};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::stat::{Mode, SFlag, fstat, umask};
use nix::unistd::{Pid, getpgid};

use crate::background::Background;
use crate::children::{self, Children, Command, Status};
use crate::commands::Commands;
use crate::git_guard::NotifyServer;
use crate::poll::poll_until;
use crate::programs::Programs;
use crate::recorder::RecorderLink;
use crate::sockets::Sockets;
use crate::state::Worker;
use crate::{dispatch, git_env};

/// Serves the run until it ends, and then exits the process.
pub(crate) fn serve(mut handles: WorkerHandles) -> ! {
    // Every thread inherits this mask, so no signal from the run's terminal can stop or kill the worker.
    let _ = SigSet::all().thread_block();
    let Ok((recorder, recorder_end)) = RecorderLink::new() else { std::process::exit(EXIT_FAILED.into()) };
    let commands = Arc::new(Commands::new(recorder, Arc::clone(&handles.rules)));
    let programs = Arc::new(Programs::new(Arc::clone(&handles.rules), handles.tier, handles.watches_programs));
    // Only the main thread may write vetted files, so it does nothing but answer seccomp notifications. The supervisor
    // thread does the rest, and spawns the threads for jobs.
    let listener = handles.seccomp_listener.take();
    let notify_server = listener
        .map(|listener| NotifyServer::new(listener, Arc::clone(&commands), Arc::clone(&programs), &mut handles));
    let supervisor = std::thread::Builder::new().spawn(move || {
        let _ = catch_unwind(AssertUnwindSafe(|| run_supervisor(handles, commands, programs, recorder_end)));
        std::process::exit(EXIT_FAILED.into())
    });
    match (supervisor, notify_server) {
        (Ok(_), Some(notify_server)) => notify_server.serve(),
        (Ok(supervisor), None) => {
            // The supervisor exits the process, so this does not return.
            let _ = supervisor.join();
        }
        (Err(_), _) => {}
    }
    std::process::exit(EXIT_FAILED.into())
}

/// The state of a run once the caller has sent its command.
struct StartedRun {
    worker: Arc<Worker>,
    start: Start,
    stdio: Vec<OwnedFd>,
    terminal: Option<OwnedFd>,
    signals: SignalFd,
    deadline: Option<Instant>,
}

/// The body of the supervisor thread. Runs the command, reports how the run ended, and exits the process.
fn run_supervisor(
    mut run: WorkerHandles,
    commands: Arc<Commands>,
    programs: Arc<Programs>,
    recorder_end: UnixStream,
) -> ! {
    let ending = match receive_command(&mut run, commands, programs, recorder_end) {
        Ok(Some(started)) => {
            let worker = Arc::clone(&started.worker);
            let background = Arc::new(Background::default());
            // These guards are dropped after `record_outcome`, so the ending is recorded before the run's processes are
            // killed.
            let _cleanup = worker.children.cleanup_on_drop();
            let _writes = CloseOnDrop(&worker.steps);
            record_outcome(&run, supervise(&run, &background, started))
        }
        Ok(None) => record_outcome(&run, Ok(Ending::NEVER_STARTED)),
        Err(error) => record_outcome(&run, Err(error)),
    };
    let _ = wire::send(&run.control, &ToCaller::Ended(ending));
    std::process::exit(0)
}

/// Records how the run ended. An error is sent to the caller, and counts as a failed start.
fn record_outcome(run: &WorkerHandles, outcome: Result<Ending>) -> Ending {
    let mut ending = outcome.unwrap_or_else(|error| {
        let _ = wire::send(&run.control, &ToCaller::NotStarted(error.to_string()));
        Ending { reason: Reason::Failed, exit_code: Some(EXIT_FAILED.into()) }
    });
    if let Some(parent) = &run.parent {
        ending = parent.final_ending(ending);
    }
    record_ending(&run.ending, ending);
    ending
}

/// Tells the caller that the worker is ready, and receives the command. Returns `None` if the caller disconnects first.
fn receive_command(
    run: &mut WorkerHandles,
    commands: Arc<Commands>,
    programs: Arc<Programs>,
    recorder_end: UnixStream,
) -> Result<Option<StartedRun>> {
    if let Some(filter) = &run.supervisor_filter {
        filter.install().context("cannot install the seccomp filter")?;
    }
    let deadline =
        run.rules.limits.wall_time_secs.and_then(|secs| Instant::now().checked_add(Duration::from_secs(secs)));
    let watched: SigSet = [Signal::SIGCHLD, Signal::SIGTERM].into_iter().collect();
    let signals = SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC).context("cannot watch for signals")?;

    let (master, terminal) = run.terminal.take().map(|pty| (pty.master, pty.slave)).unzip();
    let (steps, finisher) = StepAnnouncer::new().context("cannot create a socket to the caller")?;
    let fds: Vec<_> = [finisher.as_fd()]
        .into_iter()
        .chain(master.as_ref().map(OwnedFd::as_fd))
        .chain([recorder_end.as_fd()])
        .collect();
    if wire::send_with(&run.control, &ToCaller::Ready, &fds).is_err() {
        return Ok(None);
    }
    drop(finisher);
    drop(master);
    drop(recorder_end);
    let Ok((FromCaller::Start(mut start), stdio)) = wire::receive_with(&run.control) else { return Ok(None) };
    umask(Mode::from_bits_truncate(start.umask));
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE).context("cannot read the limit on descriptors")?;
    setrlimit(Resource::RLIMIT_NOFILE, start.open_files.min(hard_limit), hard_limit)
        .context("cannot set the limit on descriptors")?;

    git_env::add_to(&mut start.env, &run.rules);
    let processes = run.processes.take().ok_or_else(|| Error::new("the worker has no /proc"))?;
    let worker = Arc::new(Worker {
        children: Children::new(run.run, &start.env, processes, programs, run.landlock_handles.take()),
        commands,
        steps,
        sockets: Sockets::default(),
        rules: Arc::clone(&run.rules),
    });
    Ok(Some(StartedRun { worker, start, stdio, terminal, signals, deadline }))
}

/// Starts the command, and runs the supervisor's event loop until the run ends.
fn supervise(
    run: &WorkerHandles,
    background: &Arc<Background>,
    StartedRun { worker, start, stdio, terminal, signals, deadline }: StartedRun,
) -> Result<Ending> {
    let ended = |reason| Ok(Ending { reason, exit_code: None });
    let command = match start_command(&worker, background, run, &start, stdio, terminal.as_ref())? {
        Ok(command) => command,
        Err(exit_code) => return Ok(Ending { reason: Reason::Failed, exit_code: Some(exit_code.into()) }),
    };

    loop {
        // A run with no gateway or no parent polls another of its fds a second time in that slot.
        let gateway_listener = run.gateway.as_ref().map_or(&run.listener, |gateway| &gateway.listener);
        let parent = run.parent.as_ref().map_or(run.control.as_fd(), |parent| parent.worker.as_fd());
        let mut fds = [signals.as_fd(), run.control.as_fd(), run.listener.as_fd(), gateway_listener.as_fd(), parent]
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        if !poll_until(&mut fds, deadline)? {
            return ended(Reason::WallTime);
        }
        let [signalled, caller_ready, broker_connected, gateway_requested, orphaned] =
            fds.map(|fd| fd.any() != Some(false));
        if orphaned && run.parent.is_some() {
            return ended(Reason::Killed);
        }
        if signalled {
            let signal =
                signals.read_signal().context("cannot read a signal")?.map(|info| info.ssi_signo.cast_signed());
            // Only the Landlock tier kills a run with SIGTERM. The bpf tier kills it from outside its PID namespace.
            if signal == Some(libc::SIGTERM) && run.tier == Tier::Landlock {
                return ended(Reason::Killed);
            }
            match children::reap(command) {
                Some(Status::Ended(code)) => return Ok(Ending { reason: Reason::Exited, exit_code: Some(code) }),
                Some(Status::Stopped) => {
                    wire::send(&run.control, &ToCaller::Stopped).context("cannot tell the caller")?;
                }
                None => {}
            }
        }
        if caller_ready {
            match wire::receive(&run.control) {
                Ok(FromCaller::Signal(signal)) => forward_signal(signal, command),
                Ok(FromCaller::Kill) => return ended(Reason::Killed),
                Ok(FromCaller::Start(_)) | Err(_) => return ended(Reason::ClientGone),
            }
        }
        if gateway_requested && let Some(gateway) = &run.gateway {
            gateway.send_sockets();
        }
        if broker_connected && let Ok((broker, _)) = run.listener.accept() {
            dispatch::serve(&worker, background, broker);
        }
    }
}

/// Starts the run's own command, if it has one. The inner error is the exit code of a command that failed to start.
fn start_command(
    worker: &Arc<Worker>,
    background: &Arc<Background>,
    run: &WorkerHandles,
    start: &Start,
    stdio: Vec<OwnedFd>,
    terminal: Option<&OwnedFd>,
) -> Result<Result<Option<Pid>, u8>> {
    if start.argv.is_empty() {
        return Ok(Ok(None));
    }
    let stdio: [OwnedFd; 3] = stdio.try_into().map_err(|_| Error::new("the caller sent no standard descriptors"))?;
    // A directory fd from outside the sandbox would give access to the host's mounts.
    if stdio.iter().any(|fd| fstat(fd).is_ok_and(|stat| stat.st_mode & SFlag::S_IFMT.bits() == SFlag::S_IFDIR.bits())) {
        return Err(Error::new("standard input, output and error cannot be directories"));
    }
    // The worker is the session leader instead of the command, so that Ctrl-Z can stop the command.
    if let Some(terminal) = terminal {
        terminal::take_control(terminal.as_fd()).context("cannot take the run's terminal")?;
    }
    let stdio = std::array::from_fn(|slot| match terminal {
        Some(terminal) if start.on_terminal[slot] => terminal.as_fd(),
        _ => stdio[slot].as_fd(),
    });
    let place = Place::Group(terminal.map(OwnedFd::as_fd));
    // The broker needs this thread in order to learn of a held command. Any message from the caller is a reason to
    // stop.
    let while_held = &|| {
        let mut fds = [run.control.as_fd(), run.listener.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let _ = nix::poll::poll(&mut fds, nix::poll::PollTimeout::ZERO);
        if fds[1].any() == Some(true)
            && let Ok((broker, _)) = run.listener.accept()
        {
            dispatch::serve(worker, background, broker);
        }
        fds[0].any() == Some(false)
    };
    let command =
        Command { argv: &start.argv, cwd: &run.rules.workspace, env: &BTreeMap::new(), stdio, place, while_held };
    match worker.children.start(&command) {
        Ok(pid) => {
            let _ = worker.commands.own.set(pid);
            Ok(Ok(Some(pid)))
        }
        Err(failure) => {
            wire::send(&run.control, &ToCaller::NotStarted(failure.message)).context("cannot tell the caller")?;
            Ok(Err(failure.exit_code))
        }
    }
}

fn forward_signal(signal: i32, command: Option<Pid>) {
    let Some((signal, command)) = Signal::try_from(signal).ok().zip(command) else { return };
    // The command starts as the leader of a process group, but may have moved to another group since.
    let _ = if getpgid(Some(command)) == Ok(command) { killpg(command, signal) } else { kill(command, signal) };
}
