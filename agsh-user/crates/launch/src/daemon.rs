//! Finds the process of the running services, and stops it.

use std::os::fd::AsFd as _;
use std::os::unix::net::UnixStream;

use agsh_base::binary::Binary;
use agsh_base::home::Home;
use agsh_sys::process::PidFd;
use agsh_sys::wire;
use anyhow::{Context as _, bail, ensure};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::Signal;
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::Pid;

/// The flag that marks services which a command started because it needed them.
pub(crate) const BACKGROUND_FLAG: &str = "--background";
/// How long the services may take to log what is pending, and exit.
const STOP_TIMEOUT_MILLIS: u16 = 60_000;

/// The process that listens at the launch socket.
pub struct Daemon {
    process: PidFd,
    arguments: Vec<String>,
}

impl Daemon {
    /// Returns `None` if the services are not running.
    pub fn find(home: &Home) -> anyhow::Result<Option<Self>> {
        let Ok(socket) = UnixStream::connect(home.launch_socket()) else { return Ok(None) };
        let pid = getsockopt(&socket, sockopt::PeerCredentials).context("cannot ask who runs the services")?.pid();
        ensure!(pid != 0, "agsh's services run outside this container");
        let process = PidFd::open(Pid::from_raw(pid)).context("cannot find the services' process")?;
        let line = std::fs::read(format!("/proc/{pid}/cmdline")).context("cannot look at the services' process")?;
        Ok(Some(Self { process, arguments: String::from_utf8_lossy(&line).split('\0').map(String::from).collect() }))
    }

    /// Whether a command started the services, which then have no settings but those of `daemon.toml` and a board.
    pub fn is_in_background(&self) -> bool {
        self.arguments.iter().any(|word| word == BACKGROUND_FLAG)
    }

    /// Whether the socket is a service manager's, which would start the services again.
    pub fn is_managed(&self) -> bool {
        self.arguments.first().and_then(|program| program.rsplit('/').next()) != Some(Binary::Daemon.name())
    }

    /// Returns once the services have exited. Live runs go on, and stay confined.
    pub fn stop(self) -> anyhow::Result<()> {
        ensure!(
            !self.is_managed(),
            "systemd runs agsh's services; stop them with `sudo systemctl stop agsh.socket agsh`"
        );
        match self.process.signal(Signal::SIGTERM) {
            Ok(()) | Err(Errno::ESRCH) => {}
            Err(Errno::EPERM) => bail!("agsh's services are root's; use sudo"),
            Err(errno) => return Err(errno).context("cannot signal agsh's services"),
        }
        let exited =
            wire::retry(|| poll(&mut [PollFd::new(self.process.as_fd(), PollFlags::POLLIN)], STOP_TIMEOUT_MILLIS))?;
        ensure!(exited == 1, "agsh's services have not stopped within {} s", STOP_TIMEOUT_MILLIS / 1000);
        Ok(())
    }
}
