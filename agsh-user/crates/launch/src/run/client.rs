//! Asks the enforcer to start a run, and holds the caller's end of that run until it ends.

use std::ffi::{OsStr, OsString};
use std::io::{BufRead as _, BufReader, ErrorKind, PipeWriter, Read};
use std::os::fd::{AsFd as _, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use agsh_base::exit_code::EXIT_FAILED;
use agsh_base::home::{Home, RUN_VARIABLE};
use agsh_base::{output, text};
use agsh_ipc::control::{FromCaller, Start, ToCaller};
use agsh_ipc::ending::{Ending, Reason};
use agsh_ipc::launch::{Reply, Request, SILENCE_TIMEOUT, Spawn};
use agsh_ipc::run::{NO_NAMESPACE, RunId, Tier};
use agsh_jobs::unfinished::WriteFinisher;
use agsh_policy::{Observing, SealedManifest};
use agsh_project::amend::ManifestFile;
use agsh_sys::wire;
use anyhow::{Context as _, bail, ensure};
use nix::sys::socket::{getsockopt, sockopt};

use crate::broker_client::BrokerClient;
use crate::companion::Companion;
use crate::run::environment::{self, CallerEnv};
use crate::run::history::HistoryWatches;
use crate::run::proxy;
use crate::run::recording::{Record, Recording};
use crate::run::sealed_launch::SealedLaunch;
use crate::run::work::Work;
use crate::services::{self, TransientError};

/// A longer line of output is passed on in pieces.
const MAX_LINE_BYTES: u64 = 1 << 20;
/// The exit status of timeout(1) when its command times out.
const EXIT_TIMED_OUT: u8 = 124;
const EXIT_KILLED: u8 = 128 + 9;

/// One confined run. Dropping this closes the control socket, which ends the run.
pub struct Sandbox {
    pub run: RunId,
    pub sealed: SealedManifest,
    /// The control socket, which leads straight to the worker and through no service.
    pub control: UnixStream,
    /// The master side of the run's pty, if one was requested.
    pub pty_master: Option<OwnedFd>,
    finisher: WriteFinisher,
    /// The socket on which the worker asks for checkpoints. Closing it tells the worker that nothing is recorded.
    recorder_socket: Option<UnixStream>,
    start: Start,
    pub(crate) tier: Tier,
}

/// A run that has started, together with its engine if it has one.
pub struct Launched {
    /// The sandbox in which the command runs.
    pub sandbox: Sandbox,
    /// If `sandbox` is an engine, the run whose verbs the engine calls.
    driven: Option<Sandbox>,
    /// The sandboxes of the run's local servers.
    servers: Vec<Sandbox>,
    enforcer: UnixStream,
    history: HistoryWatches,
    lender: Option<Companion>,
    recorder: Option<Companion>,
    pub(super) record: Option<Record>,
    /// What is executed in place of the command's first word.
    program: Option<PathBuf>,
    pub(crate) manifest_file: Option<ManifestFile>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OutputStream {
    Out,
    Err,
}

impl Sandbox {
    /// Receives the enforcer's reply for one run, and waits until its worker is ready. Also returns whether a reply for
    /// an engine follows, and how many follow for servers.
    ///
    /// `known` is the manifest and the tier, if the caller sealed them. Otherwise they come with the reply. Whatever
    /// the tier does not enforce is added to `gaps`.
    fn receive(
        enforcer: &UnixStream,
        known: Option<(Box<SealedManifest>, Tier)>,
        caller_env: &CallerEnv,
        home: &Home,
        gaps: &mut Vec<String>,
    ) -> anyhow::Result<(Self, bool, usize)> {
        let (reply, mut fds) = services::receive_reply(enforcer)?;
        let (Reply::Started(started), Some(control)) = (reply, fds.pop().map(UnixStream::from)) else {
            bail!("the enforcer did not start the run");
        };
        let run = started.run;
        let gateway = started.gateway.as_ref();
        let (sealed, tier) = known.or(started.child_manifest).context("the enforcer did not say what the run holds")?;
        let temporary = (tier == Tier::Landlock).then(|| run.temporary_directory());
        let proxy_variables = proxy::variables(&sealed, gateway, &run.trust_files(home));
        let env = environment::for_run(&sealed, home, caller_env, temporary.as_deref(), proxy_variables)?;
        let new_gaps: Vec<_> = started.not_enforced.into_iter().filter(|gap| !gaps.contains(gap)).collect();
        gaps.extend(new_gaps);
        control.set_read_timeout(Some(SILENCE_TIMEOUT))?;
        let (first_message, mut fds) = wire::receive_with(&control).map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => TransientError::from_io("worker", error),
            _ => anyhow::Error::new(error).context("the run ended before it started"),
        })?;
        ensure!(matches!(first_message, ToCaller::Ready), "the run's worker failed to start");
        control.set_read_timeout(None)?;
        let is_socket = |fd: &mut OwnedFd| getsockopt(fd, sockopt::SockType).is_ok();
        let recorder_socket = if fds.len() > 1 { fds.pop_if(is_socket).map(UnixStream::from) } else { None };
        let mut fds = fds.into_iter();
        let socket = fds.next().context("agsh's services are of an earlier version; restart them")?;
        let finisher = WriteFinisher::start(socket).context("cannot start a thread")?;
        let start = Start {
            argv: Vec::new(),
            env,
            on_terminal: [false; 3],
            umask: caller_env.umask,
            open_files: caller_env.open_files,
        };
        Ok((
            Self { run, sealed: *sealed, control, pty_master: fds.next(), finisher, recorder_socket, start, tier },
            started.has_engine,
            started.servers.len(),
        ))
    }

    pub(crate) fn variable(&self, name: &str) -> &OsStr {
        self.start.env.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_os_str()).unwrap_or_default()
    }

    fn begin(&self, argv: Vec<OsString>, stdio: &[BorrowedFd<'_>], on_terminal: [bool; 3]) -> anyhow::Result<()> {
        let start = Start { argv, on_terminal, env: self.start.env.clone(), ..self.start };
        wire::send_with(&self.control, &FromCaller::Start(start), stdio).context("the run ended before it started")
    }
}

impl Launched {
    /// Starts a run that has no parent, and warns about whatever its tier does not enforce.
    pub(crate) fn top_level(
        sealed_launch: SealedLaunch,
        home: &Home,
        broker: &dyn BrokerClient,
    ) -> anyhow::Result<Self> {
        let SealedLaunch { launch, caller_env, logins, program, manifest_file, is_unrecorded, connection } =
            sealed_launch;
        let history = HistoryWatches::begin(&launch.sealed)?;
        let recording = if is_unrecorded { None } else { Recording::prepare(&launch, home)? };
        let known = (Box::new(launch.sealed.clone()), launch.tier);
        let mut gaps = Vec::new();
        let enforcer = services::send_request(&home.launch_socket(), connection, &Request::Launch(Box::new(launch)))?;
        let mut launched = Self {
            history,
            program,
            manifest_file,
            ..Self::receive(enforcer, Some(known), &caller_env, home, &mut gaps)?
        };
        let workers = launched.take_recorder_sockets();
        let started = recording.and_then(|recording| {
            recording.start(launched.run(), workers, broker.log_reader(home), &launched.enforcer)
        });
        (launched.recorder, launched.record) = started.unzip();
        let top = launched.driven.as_ref().unwrap_or(&launched.sandbox);
        launched.lender = broker.lend_secrets(home, top.run, &top.sealed, logins)?;
        if let Some(chosen_by) = launched.sandbox.sealed.observing {
            let why = if chosen_by == Observing::Host { ", as this host is set to" } else { "" };
            output::print_error(&format!(
                "only observing{why}: the manifest is not enforced, and what it would deny is logged"
            ));
        }
        if !gaps.is_empty() {
            output::print_error(&launched.summarize_gaps(&gaps));
        }
        Ok(launched)
    }

    /// Returns a one-line warning about what the tier does not enforce. The full list is in the log.
    fn summarize_gaps(&self, gaps: &[String]) -> String {
        let worst = if gaps.iter().any(|gap| gap.starts_with(NO_NAMESPACE)) {
            format!("denies and guards inside a grant ({NO_NAMESPACE})")
        } else {
            "denies and guards on new files".into()
        };
        format!(
            "not enforced by {}: {worst}, and more; see not_enforced in `agsh audit tail --run {} --format json`",
            self.sandbox.tier.name(),
            self.sandbox.run
        )
    }

    /// Makes one attempt to start a child. It prints no warning about what is not enforced: whoever started the parent
    /// has seen that warning, and the child's list is in the log.
    pub(crate) fn child(spawn: &Spawn, caller_env: &CallerEnv, home: &Home) -> anyhow::Result<Self> {
        let enforcer = services::send_request(&home.spawn_socket(), None, spawn)?;
        let mut launched = Self::receive(enforcer, None, caller_env, home, &mut Vec::new())?;
        // The caller of the topmost run records a child's changes too.
        launched.take_recorder_sockets();
        Ok(launched)
    }

    fn take_recorder_sockets(&mut self) -> Vec<UnixStream> {
        [&mut self.sandbox]
            .into_iter()
            .chain(&mut self.driven)
            .chain(&mut self.servers)
            .filter_map(|it| it.recorder_socket.take())
            .collect()
    }

    fn receive(
        enforcer: UnixStream,
        known: Option<(Box<SealedManifest>, Tier)>,
        caller_env: &CallerEnv,
        home: &Home,
        gaps: &mut Vec<String>,
    ) -> anyhow::Result<Self> {
        let (mut sandbox, has_engine, server_count) = Sandbox::receive(&enforcer, known, caller_env, home, gaps)?;
        let mut driven = None;
        if has_engine {
            let (engine, ..) = Sandbox::receive(&enforcer, None, caller_env, home, gaps)?;
            sandbox.begin(Vec::new(), &[], [false; 3])?;
            driven = Some(std::mem::replace(&mut sandbox, engine));
        }
        let mut servers = Vec::new();
        for _ in 0..server_count {
            let (server, ..) = Sandbox::receive(&enforcer, None, &caller_env.for_servers(), home, gaps)?;
            server.begin(Vec::new(), &[], [false; 3])?;
            servers.push(server);
        }
        Ok(Self {
            sandbox,
            driven,
            servers,
            enforcer,
            history: HistoryWatches::default(),
            lender: None,
            recorder: None,
            record: None,
            program: None,
            manifest_file: None,
        })
    }

    /// Returns the id of the run that has the verbs and the budget, which is never the engine.
    pub fn run(&self) -> RunId {
        self.driven.as_ref().unwrap_or(&self.sandbox).run
    }

    /// Returns the id of the sandbox of each local server, with the server's name.
    pub(crate) fn server_runs(&self) -> Vec<(RunId, String)> {
        let names = self.driven.as_ref().unwrap_or(&self.sandbox).sealed.server_rights.keys();
        self.servers.iter().map(|server| server.run).zip(names.cloned()).collect()
    }

    /// Tells the worker to start the command, if there is one, and to accept verb calls.
    pub fn begin(&self, work: &Work, stdio: &[BorrowedFd<'_>], on_terminal: [bool; 3]) -> anyhow::Result<()> {
        let mut argv = work.argv(&self.sandbox.sealed)?;
        if let Some((first, program)) = argv.first_mut().zip(self.program.clone()) {
            *first = program.into();
        }
        self.sandbox.begin(argv, stdio, on_terminal)
    }

    /// Like [`Self::pipe_to`], but calls `on_line` for each line of output.
    pub fn pipe(
        self,
        work: &Work,
        write_input: impl FnOnce(PipeWriter) + Send + 'static,
        on_line: impl Fn(OutputStream, String) + Sync,
    ) -> anyhow::Result<u8> {
        self.pipe_to(work, write_input, |stream, pipe| {
            let mut lines = BufReader::new(pipe);
            let mut line = Vec::new();
            while (&mut lines).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|bytes| bytes > 0) {
                on_line(stream, text::from_bytes(&std::mem::take(&mut line)));
            }
        })
    }

    /// Runs the work to its end with pipes as its standard streams, and returns its exit status.
    ///
    /// `write_input` runs on a detached thread. `read` is called once for each output pipe, and also with the worker's
    /// message if the command could not be started.
    pub(crate) fn pipe_to(
        self,
        work: &Work,
        write_input: impl FnOnce(PipeWriter) + Send + 'static,
        read: impl Fn(OutputStream, &mut dyn Read) + Sync,
    ) -> anyhow::Result<u8> {
        let (stdin, input) = std::io::pipe()?;
        let (mut out, stdout) = std::io::pipe()?;
        let (mut err, stderr) = std::io::pipe()?;
        self.begin(work, &[stdin.as_fd(), stdout.as_fd(), stderr.as_fd()], [false; 3])?;
        // The worker has its own copies. Close these, so that the readers see the end of the output.
        drop((stdin, stdout, stderr));
        std::thread::Builder::new().spawn(move || write_input(input))?;
        std::thread::scope(|scope| {
            std::thread::Builder::new().spawn_scoped(scope, || read(OutputStream::Out, &mut out))?;
            std::thread::Builder::new().spawn_scoped(scope, || read(OutputStream::Err, &mut err))?;
            let ending = loop {
                match wire::receive(&self.sandbox.control) {
                    Ok(ToCaller::Stopped) => {}
                    Ok(ToCaller::NotStarted(message)) => {
                        read(OutputStream::Err, &mut format!("agsh: {message}\n").as_bytes());
                    }
                    Ok(ToCaller::Ended(ending)) => break Some(ending),
                    Ok(ToCaller::Ready) | Err(_) => break None,
                }
            };
            Ok(exit_code(self.finish(ending)))
        })
    }

    /// Ends the run. If the services are up, waits for up to [`SILENCE_TIMEOUT`] until they have logged the end.
    /// `ending` is what the command's worker reported, and the result is how the command ended.
    pub fn finish(self, ending: Option<Ending>) -> Option<Ending> {
        let Self { sandbox, driven, servers, enforcer, history, lender, recorder, .. } = self;
        drop(lender);
        // An engine is killed when the run that it drives ends, and only that run's worker knows the reason.
        let mut cause = None;
        if let Some(driven) = &driven
            && ending.is_none_or(|ending| ending.exit_code.is_none())
            && driven.control.set_nonblocking(true).is_ok()
            && let Ok(ToCaller::Ended(driven_ending)) = wire::receive(&driven.control)
        {
            cause = Some(driven_ending);
        }
        let mut enforcer_responds = true;
        for sandbox in servers.into_iter().chain([sandbox]).chain(driven) {
            let _ = sandbox.control.shutdown(std::net::Shutdown::Both);
            if enforcer_responds
                && wire::receive::<Reply>(&enforcer).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
            {
                enforcer_responds = false;
            }
            sandbox.finisher.wait();
        }
        // Print nothing for a child, because its parent would take the message for the child's own output.
        if !enforcer_responds && std::env::var_os(RUN_VARIABLE).is_none() {
            let seconds = SILENCE_TIMEOUT.as_secs();
            output::print_error(&format!(
                "agsh's services have not answered for {seconds} s; they will log the run's end later"
            ));
        }
        drop(recorder);
        history.end();
        cause.or(ending)
    }
}

/// Returns the exit status of `agsh run`. `None` means that the worker was killed.
pub(crate) fn exit_code(ending: Option<Ending>) -> u8 {
    match ending {
        Some(Ending { exit_code: Some(code), .. }) => u8::try_from(code).unwrap_or(EXIT_FAILED),
        Some(Ending { reason: Reason::WallTime, .. }) => EXIT_TIMED_OUT,
        _ => EXIT_KILLED,
    }
}
