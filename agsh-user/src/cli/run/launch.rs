//! Has the enforcer start a run, and is its caller until it ends.

use std::ffi::OsString;
use std::io::{BufRead as _, BufReader, PipeReader, PipeWriter, Read as _};
use std::os::fd::{AsFd as _, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context as _, bail, ensure};

use super::environment::Surroundings;
use super::history::History;
use super::prepare::RunFlags;
use super::work::Work;
use super::{environment, proxy};
use crate::cli::{client, services};
use crate::enforcer::messages::{Launch, NO_NAMESPACE, Reply, Request, RunId, Spawn, Tier};
use crate::home::{Home, RUN_VARIABLE};
use crate::policy::Sealed;
use crate::worker::Finisher;
use crate::worker::messages::{EXIT_FAILED, Ending, FromCaller, Reason, Start, ToCaller};
use crate::{text, wire};

/// How long the caller waits for the end to be logged and the run to be cleared away.
const FINISH_TIMEOUT: Duration = Duration::from_secs(15);
/// A longer line of output is passed on in pieces.
const MAX_LINE_BYTES: u64 = 1 << 20;
/// What `timeout` exits with.
const EXIT_TIMED_OUT: u8 = 124;
const EXIT_KILLED: u8 = 128 + 9;

/// One run that is confined, and lasts until this is dropped.
pub struct Cage {
    pub run: RunId,
    pub sealed: Sealed,
    /// The line to the worker. It passes through no service.
    pub control: UnixStream,
    /// The run's terminal, if one was asked for.
    pub master: Option<OwnedFd>,
    finisher: Finisher,
    start: Start,
    tier: Tier,
}

pub struct Launched {
    /// Where the command runs.
    pub cage: Cage,
    /// If that is an engine's, the run whose verbs it calls.
    driven: Option<Cage>,
    enforcer: UnixStream,
    history: History,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Channel {
    Out,
    Err,
}

impl Cage {
    /// `known` is the manifest and tier, unless the enforcer settles those. Also returns whether an engine follows.
    fn hear(
        enforcer: &UnixStream,
        known: Option<(Box<Sealed>, Tier)>,
        around: &Surroundings,
        home: &Home,
        gaps: &mut Vec<String>,
    ) -> anyhow::Result<(Self, bool)> {
        let (reply, mut fds) =
            wire::receive_with(enforcer).context("agsh's services stopped before the run started")?;
        let (started, control) = match (reply, fds.pop()) {
            (Reply::Started(started), Some(control)) => (started, UnixStream::from(control)),
            (Reply::Refused(reason), _) => bail!(reason),
            _ => bail!("the enforcer did not start the run"),
        };
        let (run, gateway) = (started.run, started.gateway.as_ref());
        let (sealed, tier) = known.or(started.settled).context("the enforcer did not say what the run holds")?;
        let temporary = (tier == Tier::Landlock).then(|| run.temporary_directory());
        let own = proxy::variables(&sealed, gateway, &run.trust_file(home));
        let env = environment::for_run(&sealed, home, around, temporary.as_deref(), own)?;
        gaps.extend(started.not_enforced.into_iter().filter(|gap| !gaps.contains(gap)).collect::<Vec<_>>());
        let (ToCaller::Ready, fds) = wire::receive_with(&control).context("the run ended before it started")? else {
            bail!("the run's worker failed to start");
        };
        let mut fds = fds.into_iter();
        let line = fds.next().context("agsh's services are of an earlier version; restart them")?;
        let finisher = Finisher::start(line).context("cannot start a thread")?;
        let start = Start {
            argv: Vec::new(),
            env,
            on_terminal: [false; 3],
            umask: around.umask,
            open_files: around.open_files,
        };
        Ok((Self { run, sealed: *sealed, control, master: fds.next(), finisher, start, tier }, started.has_engine))
    }

    fn begin(&self, argv: Vec<OsString>, stdio: &[BorrowedFd<'_>], on_terminal: [bool; 3]) -> anyhow::Result<()> {
        let start = Start { argv, on_terminal, env: self.start.env.clone(), ..self.start };
        wire::send_with(&self.control, &FromCaller::Start(start), stdio).context("the run ended before it started")
    }
}

impl Launched {
    pub fn start(flags: &RunFlags, work: &Work, home: &Home, terminal: bool) -> anyhow::Result<Self> {
        // The variable only chooses what to try. The enforcer asks the kernel which run this process is in.
        if std::env::var_os(RUN_VARIABLE).is_none() {
            let (launch, around) = flags.seal(work, home)?;
            return Self::of(Launch { terminal, ..launch }, &around, home);
        }
        let (spawn, wanted, around) = flags.for_child(work)?;
        let launched = Self::child(&Spawn { terminal, ..spawn }, &around, home)?;
        let tier = launched.cage.tier;
        ensure!(wanted.is_none_or(|wanted| wanted == tier), "a child has its parent's tier, which is {}", tier.name());
        Ok(launched)
    }

    pub fn of(launch: Launch, around: &Surroundings, home: &Home) -> anyhow::Result<Self> {
        let enforcer = services::dial(home)?.context("agsh's services have stopped")?;
        let history = History::watch(&launch.sealed)?;
        let (known, mut gaps) = ((Box::new(launch.sealed.clone()), launch.tier), Vec::new());
        // A refusal can come before the request is read, so it is looked for even if sending fails.
        let _ = wire::send(&enforcer, &Request::Launch(Box::new(launch)));
        let launched = Self { history, ..Self::hear(enforcer, Some(known), around, home, &mut gaps)? };
        if !gaps.is_empty() {
            client::complain(&launched.sum_up(&gaps));
        }
        Ok(launched)
    }

    /// One line for all that is not enforced. The log has the list.
    fn sum_up(&self, gaps: &[String]) -> String {
        let worst = if gaps.iter().any(|gap| gap.starts_with(NO_NAMESPACE)) {
            format!("denies and guards inside a grant ({NO_NAMESPACE})")
        } else {
            "denies and guards on new files".into()
        };
        format!(
            "not enforced by {}: {worst}, and more; see not_enforced in `agsh audit tail --run {} --format json`",
            self.cage.tier.name(),
            self.cage.run
        )
    }

    /// Whoever started the parent has been told what is not enforced, and a child's gaps are in the log.
    pub fn child(spawn: &Spawn, around: &Surroundings, home: &Home) -> anyhow::Result<Self> {
        let enforcer = UnixStream::connect(home.spawn_socket()).context("cannot reach agsh's services")?;
        let _ = wire::send(&enforcer, spawn);
        Self::hear(enforcer, None, around, home, &mut Vec::new())
    }

    fn hear(
        enforcer: UnixStream,
        known: Option<(Box<Sealed>, Tier)>,
        around: &Surroundings,
        home: &Home,
        gaps: &mut Vec<String>,
    ) -> anyhow::Result<Self> {
        let (cage, has_engine) = Cage::hear(&enforcer, known, around, home, gaps)?;
        if !has_engine {
            return Ok(Self { cage, driven: None, enforcer, history: History::default() });
        }
        cage.begin(Vec::new(), &[], [false; 3])?;
        Ok(Self {
            cage: Cage::hear(&enforcer, None, around, home, gaps)?.0,
            driven: Some(cage),
            enforcer,
            history: History::default(),
        })
    }

    /// The run that has the verbs and the budget.
    pub fn run(&self) -> RunId {
        self.driven.as_ref().unwrap_or(&self.cage).run
    }

    /// Has the worker start the work, if there is any, and take calls.
    pub fn begin(&self, work: &Work, stdio: &[BorrowedFd<'_>], on_terminal: [bool; 3]) -> anyhow::Result<()> {
        self.cage.begin(work.argv(&self.cage.sealed)?, stdio, on_terminal)
    }

    /// Sees the work through with pipes, and returns its exit status. `feed` has a thread that nobody waits for.
    pub fn pipe(
        self,
        work: &Work,
        feed: impl FnOnce(PipeWriter) + Send + 'static,
        hear: impl Fn(Channel, String) + Sync,
    ) -> anyhow::Result<u8> {
        let ((stdin, input), (out, stdout), (err, stderr)) = (std::io::pipe()?, std::io::pipe()?, std::io::pipe()?);
        self.begin(work, &[stdin.as_fd(), stdout.as_fd(), stderr.as_fd()], [false; 3])?;
        drop((stdin, stdout, stderr));
        std::thread::Builder::new().spawn(move || feed(input))?;
        let read = |channel, pipe: PipeReader| {
            let (mut lines, mut line) = (BufReader::new(pipe), Vec::new());
            while (&mut lines).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|bytes| bytes > 0) {
                hear(channel, text::from_bytes(&std::mem::take(&mut line)));
            }
        };
        std::thread::scope(|scope| {
            std::thread::Builder::new().spawn_scoped(scope, || read(Channel::Out, out))?;
            std::thread::Builder::new().spawn_scoped(scope, || read(Channel::Err, err))?;
            let ending = loop {
                match wire::receive(&self.cage.control) {
                    Ok(ToCaller::Stopped) => {}
                    Ok(ToCaller::NotStarted(message)) => hear(Channel::Err, format!("agsh: {message}\n")),
                    Ok(ToCaller::Ended(ending)) => break Some(ending),
                    Ok(ToCaller::Ready) | Err(_) => break None,
                }
            };
            Ok(exit_code(self.finish(ending)))
        })
    }

    /// Ends the run, and waits until that is in the log, if the services are there to write it. Returns how the
    /// command ended, given what its worker said.
    pub fn finish(self, ending: Option<Ending>) -> Option<Ending> {
        let Self { cage, driven, enforcer, history } = self;
        // An engine is cut short when the run that it drives is, which knows why.
        let cause =
            driven.as_ref().filter(|_| ending.is_none_or(|ending| ending.exit_code.is_none())).and_then(|driven| {
                match driven.control.set_nonblocking(true).and_then(|()| wire::receive(&driven.control)) {
                    Ok(ToCaller::Ended(ending)) => Some(ending),
                    _ => None,
                }
            });
        let _ = enforcer.set_read_timeout(Some(FINISH_TIMEOUT));
        for cage in [Some(cage), driven].into_iter().flatten() {
            let _ = cage.control.shutdown(std::net::Shutdown::Both);
            let _ = wire::receive::<Reply>(&enforcer);
            cage.finisher.wait();
        }
        history.end();
        cause.or(ending)
    }
}

/// `None` is a worker that was killed.
pub fn exit_code(ending: Option<Ending>) -> u8 {
    match ending {
        Some(Ending { exit_code: Some(code), .. }) => u8::try_from(code).unwrap_or(EXIT_FAILED),
        Some(Ending { reason: Reason::WallTime, .. }) => EXIT_TIMED_OUT,
        _ => EXIT_KILLED,
    }
}
