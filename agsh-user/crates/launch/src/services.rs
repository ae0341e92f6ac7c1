//! Connects to the enforcer and exchanges messages with it. Starts the services first if the caller is allowed to.

use std::ffi::CString;
use std::fs::File;
use std::io::{ErrorKind, Read as _, Seek as _, SeekFrom};
use std::os::fd::{AsFd as _, AsRawFd as _, OwnedFd};
use std::os::unix::ffi::OsStrExt as _;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use agsh_base::binary::Binary;
use agsh_base::home::{HOME_VARIABLE, Home};
use agsh_ipc::installation::Installation;
use agsh_ipc::launch::{Attempt, Reply, Request, SILENCE_TIMEOUT};
use agsh_policy::error::in_one_line;
use agsh_sys::spawn::{Place, Spawn};
use agsh_sys::wire;
use anyhow::{Context as _, bail};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, socket};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::geteuid;
use serde::Serialize;

use crate::daemon::BACKGROUND_FLAG;

/// How long newly started services have to open their sockets. This does not include loading the BPF programs, which
/// they do later.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// How long the enforcer may keep answering [`Reply::Heartbeat`]. The slowest case is loading the BPF programs on an
/// emulated machine.
const WORK_TIMEOUT: Duration = Duration::from_mins(5);
/// How old a [`Connection`] may be when a request is sent over it. The enforcer closes a connection on which no request
/// has arrived after 30 s.
const MAX_CONNECTION_AGE: Duration = Duration::from_secs(10);
const UNIT_DIRECTORIES: [&str; 4] =
    ["/etc/systemd/system", "/usr/local/lib/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system"];
/// How much of the services' log is shown when they fail to start.
const MAX_SHOWN_LOG_BYTES: u64 = 64 << 10;

/// A failure that may go away on a retry. The request has had no effect.
#[derive(Debug, thiserror::Error)]
pub(crate) enum TransientError {
    /// A limit on runs, starts or requests has been reached.
    #[error("{0}")]
    Full(String),
    /// The services are stopped or restarting.
    #[error("{0}")]
    Unavailable(String),
    /// The named process did not answer within [`SILENCE_TIMEOUT`].
    #[error("agsh's {0} has not answered for {seconds} s; it may be stopped", seconds = SILENCE_TIMEOUT.as_secs())]
    Silent(String),
}

impl TransientError {
    /// Classifies an I/O error on the socket to the process called `name`. Only a timeout or a closed connection gives
    /// a [`TransientError`].
    pub(crate) fn from_io(name: &str, error: std::io::Error) -> anyhow::Error {
        match error.kind() {
            ErrorKind::WouldBlock => Self::Silent(name.into()).into(),
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                Self::Unavailable(format!("agsh's {name} stopped before it answered")).into()
            }
            _ => anyhow::Error::new(error).context(format!("cannot communicate with agsh's {name}")),
        }
    }
}

/// A connection to the enforcer's launch socket on which nothing has been sent yet.
///
/// The enforcer takes the caller's identity from the credentials that the process had when it connected, so a
/// connection must not be kept across a change of user. The enforcer also counts an open connection as a request in
/// progress, so one that will not be used should be dropped at once.
pub struct Connection {
    stream: UnixStream,
    connected_at: Instant,
}

impl Connection {
    fn open(home: &Home) -> anyhow::Result<Option<Self>> {
        let stream = connect(&home.launch_socket())?;
        Ok(stream.map(|stream| Self { stream, connected_at: Instant::now() }))
    }

    /// Whether the enforcer is still waiting for the request. It may have timed out, or restarted.
    fn is_usable(&self) -> bool {
        // With no events requested, `poll` reports only a hangup or an error.
        let mut fds = [PollFd::new(self.stream.as_fd(), PollFlags::empty())];
        self.connected_at.elapsed() < MAX_CONNECTION_AGE && poll(&mut fds, PollTimeout::ZERO) == Ok(0)
    }
}

/// Connects to one of the enforcer's sockets, or returns `None` if nothing is listening. Reads and writes on the
/// connection time out after [`SILENCE_TIMEOUT`].
fn connect(path: &Path) -> anyhow::Result<Option<UnixStream>> {
    let attempt = || {
        let connection = UnixStream::from(socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?);
        // The write timeout also applies to `connect`, which blocks while the listener's backlog is full.
        connection.set_write_timeout(Some(SILENCE_TIMEOUT))?;
        connection.set_read_timeout(Some(SILENCE_TIMEOUT))?;
        let address = UnixAddr::new(path)?;
        wire::retry(|| nix::sys::socket::connect(connection.as_raw_fd(), &address))?;
        std::io::Result::Ok(connection)
    };
    match attempt() {
        Ok(connection) => Ok(Some(connection)),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => Ok(None),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Err(TransientError::from_io("enforcer", error)),
        Err(error) => Err(error).with_context(|| format!("cannot connect to {}", path.display())),
    }
}

/// Sends a request to one of the enforcer's sockets, and returns the connection for [`receive_reply`].
/// It uses `existing`, a connection to the same socket, if that is still usable, and otherwise connects again.
pub(crate) fn send_request(
    socket: &Path,
    existing: Option<Connection>,
    request: &impl Serialize,
) -> anyhow::Result<UnixStream> {
    let enforcer = match existing.filter(Connection::is_usable) {
        Some(connection) => connection.stream,
        None => connect(socket)?.ok_or_else(|| TransientError::Unavailable("agsh's services have stopped".into()))?,
    };
    match wire::send(&enforcer, request) {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::InvalidData) => {
            Err(TransientError::from_io("enforcer", error))
        }
        // The enforcer may refuse and close the connection before it reads the request. Ignore a failure to send, so
        // that the caller goes on to read that refusal.
        _ => Ok(enforcer),
    }
}

/// Tells the services of a run that this process has refused, if they are running. With `AGSH_HOME` the machine's own are
/// told too, since it may be their policy that has refused it.
pub(crate) fn report_refusal(home: &Home, attempt: &Attempt, reason: &str) {
    let of_machine = Some(Home::system())
        .filter(|system| home.moved_to.is_some() && reason.contains(&*system.host_policy().to_string_lossy()));
    for home in of_machine.iter().chain([home]) {
        let request = Request::ReportRefusal { attempt: attempt.clone(), reason: in_one_line(reason) };
        let _ = send_request(&home.launch_socket(), None, &request).and_then(|enforcer| receive_reply(&enforcer));
    }
}

/// Receives the enforcer's next reply and its fds, and skips heartbeats. A refusal is returned as an error.
pub(crate) fn receive_reply(enforcer: &UnixStream) -> anyhow::Result<(Reply, Vec<OwnedFd>)> {
    let began = Instant::now();
    loop {
        let (reply, fds) = wire::receive_with(enforcer).map_err(|error| TransientError::from_io("enforcer", error))?;
        match reply {
            Reply::Heartbeat if began.elapsed() < WORK_TIMEOUT => {}
            Reply::Heartbeat => bail!("agsh's enforcer has not finished in {} s", WORK_TIMEOUT.as_secs()),
            Reply::Refused(reason) => bail!(reason),
            Reply::Full(reason) => bail!(TransientError::Full(reason)),
            Reply::Unavailable(reason) => bail!(TransientError::Unavailable(reason)),
            Reply::BrokerSilent => bail!(TransientError::Silent("broker".into())),
            reply => return Ok((reply, fds)),
        }
    }
}

/// Connects to the enforcer, and first starts the services if they are not running. Root may start them, and so may any
/// user who sets `AGSH_HOME`. Services that are started this way load no BPF program until a run needs it.
pub fn ensure(home: &Home) -> anyhow::Result<Connection> {
    ensure_with(home, &[])
}

/// Like [`ensure`]. If this starts the services, they get `flags` too.
pub fn ensure_with(home: &Home, flags: &[&str]) -> anyhow::Result<Connection> {
    if let Some(connection) = Connection::open(home)? {
        return Ok(connection);
    }
    if !geteuid().is_root() && home.moved_to.is_none() {
        let is_packaged = UNIT_DIRECTORIES.iter().any(|directory| Path::new(directory).join("agsh.service").exists());
        let start = if is_packaged && Path::new("/run/systemd/system").exists() {
            "sudo systemctl start agsh"
        } else {
            "sudo agsh daemon"
        };
        bail!(
            "agsh's services are not running; start them with `{start}` or, without root, set {HOME_VARIABLE} to a \
             directory of yours and pass `--enforcement landlock`"
        );
    }
    // `agshd` checks the binaries too, but it cannot vouch for its own file before root executes it.
    Installation::open()?;
    let log = home.runtime.join("daemon.log");
    let output =
        std::fs::create_dir_all(&home.runtime).and_then(|()| File::options().create(true).append(true).open(&log));
    let output = output.with_context(|| format!("cannot create {}", log.display()))?;
    let logged_before = output.metadata()?.len();
    let null = File::open("/dev/null").context("cannot open /dev/null")?;
    let home_variable =
        |dir: &std::path::PathBuf| CString::new([HOME_VARIABLE.as_bytes(), b"=", dir.as_os_str().as_bytes()].concat());
    let daemon = Spawn {
        // Execute the daemon by its path and not by an fd, because `ps` shows the last component of that path.
        program: &CString::new(Binary::Daemon.path()?.as_os_str().as_bytes())?,
        argv: &["agshd", "--on-demand", BACKGROUND_FLAG]
            .iter()
            .chain(flags)
            .map(|&word| CString::new(word))
            .collect::<Result<Vec<_>, _>>()?,
        env: &home.moved_to.iter().map(home_variable).collect::<Result<Vec<_>, _>>()?,
        stdio: [null.as_fd(), output.as_fd(), output.as_fd()],
        cwd: c"/",
        place: Place::Session,
    }
    .start()
    .context("cannot start agsh's services")?;

    let mut deadline = Instant::now() + STARTUP_TIMEOUT;
    while Instant::now() < deadline {
        if let Some(connection) = Connection::open(home)? {
            return Ok(connection);
        }
        // The daemon may have exited because another caller started one at the same time. Give that one a moment to
        // start listening.
        if matches!(
            waitpid(daemon.pid, Some(WaitPidFlag::WNOHANG)),
            Ok(WaitStatus::Exited(..) | WaitStatus::Signaled(..))
        ) {
            deadline = Instant::now() + Duration::from_secs(2);
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    let mut logged = Vec::new();
    let _ = File::open(&log).and_then(|mut log| {
        log.seek(SeekFrom::Start(logged_before))?;
        log.take(MAX_SHOWN_LOG_BYTES).read_to_end(&mut logged)
    });
    bail!("agsh's services did not start: {}", String::from_utf8_lossy(&logged).trim())
}
