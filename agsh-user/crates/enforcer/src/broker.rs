//! Starts the broker without privileges.

use std::collections::BTreeMap;
use std::os::fd::{AsFd as _, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt as _;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use agsh_base::binary::Binary;
use agsh_base::error::{Context as _, Error, Result};
use agsh_base::home::{HOME_VARIABLE, Home};
use agsh_ipc::batch::{BrokerInit, FromBroker};
use agsh_ipc::installation::Installation;
use agsh_ipc::settings::{CHECK_ARGUMENT, Network, Settings};
use agsh_sys::wire;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid};
use serde::de::DeserializeOwned;

use crate::broker_account::BrokerAccount;
use crate::runtime::Runtime;

/// A broker that takes this long to start, or to make room for a batch, is replaced.
const LINE_TIMEOUT: Duration = Duration::from_mins(2);
/// How long it gets to stop by itself.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The site's proxy and CA store, which the broker takes from the services' own environment.
const EGRESS_VARIABLES: [&str; 6] =
    ["HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy", "SSL_CERT_FILE", "SSL_CERT_DIR"];

/// What systemd gave the services. Only their own user can read it, so the broker cannot. systemd bounds it at 1 MiB.
pub(crate) fn credentials() -> BTreeMap<String, String> {
    let entries = std::env::var_os("CREDENTIALS_DIRECTORY").and_then(|directory| std::fs::read_dir(directory).ok());
    let read = |entry: std::fs::DirEntry| {
        Some((entry.file_name().into_string().ok()?, std::fs::read_to_string(entry.path()).ok()?))
    };
    entries.into_iter().flatten().flatten().filter_map(read).collect()
}

pub(crate) struct BrokerProcess {
    child: Child,
    pub line: UnixStream,
}

impl BrokerProcess {
    fn spawn(installation: &Installation, home: &Home, account: BrokerAccount, arguments: &[&str]) -> Result<Self> {
        let (line, far_end) = UnixStream::pair().context("cannot create a socket pair")?;
        line.set_read_timeout(Some(LINE_TIMEOUT)).context("cannot set a timeout")?;
        line.set_write_timeout(Some(LINE_TIMEOUT)).context("cannot set a timeout")?;
        let mut command = Command::new(installation.program(Binary::Broker));
        command.arg0(Binary::Broker.name()).args(arguments).current_dir("/");
        command.stdin(OwnedFd::from(far_end)).stdout(Stdio::null());
        command.env_clear().envs(home.moved_to.iter().map(|dir| (HOME_VARIABLE, dir)));
        command.envs(std::env::vars_os().filter(|(name, _)| EGRESS_VARIABLES.iter().any(|passed| name == passed)));
        // With no search list, the resolver asks only for the very name that a manifest declared.
        command.env("LOCALDOMAIN", "");
        if geteuid().is_root() {
            // This drops the supplementary groups too.
            command.uid(account.uid).gid(account.gid);
        }
        Ok(Self { child: command.spawn().context(format_args!("cannot start {}", Binary::Broker))?, line })
    }

    /// Has a broker try the certificates and keys of the settings, which root does not parse.
    pub(crate) fn check(
        installation: &Installation,
        home: &Home,
        network: &Network,
        settings: &Settings,
    ) -> Result<()> {
        let broker = Self::spawn(installation, home, BrokerAccount::choose()?, &[CHECK_ARGUMENT])?;
        wire::send(&broker.line, &(network, settings))
            .and_then(|()| broker.receive::<Result<(), String>>())
            .context("cannot have the broker check the settings")?
            .map_err(Error::new)
    }

    /// Returns once the broker has opened the log.
    pub(crate) fn start(
        installation: &Installation,
        home: &Home,
        account: BrokerAccount,
        runtime: &Runtime,
        welcome: &BrokerInit,
    ) -> Result<Self> {
        let broker = Self::spawn(installation, home, account, &[])?;
        runtime
            .network
            .hand_over(&broker.line)
            .and_then(|()| {
                wire::send_with(&broker.line, welcome, &[runtime.human_door.as_fd(), runtime.agent_door.as_fd()])
            })
            .and_then(|()| broker.receive::<FromBroker>())
            .context("the broker did not start")?;
        Ok(broker)
    }

    /// Receives one message. The broker is less trusted than root, so the number of values is limited as for a caller.
    pub(crate) fn receive<T: DeserializeOwned>(&self) -> std::io::Result<T> {
        wire::receive_at_most(&self.line, wire::MAX_MESSAGE_BYTES)
    }
}

impl Drop for BrokerProcess {
    /// The broker stops when its line closes.
    fn drop(&mut self) {
        let _ = self.line.shutdown(std::net::Shutdown::Both);
        let _ = kill(Pid::from_raw(self.child.id().cast_signed()), Signal::SIGCONT);
        let deadline = Instant::now() + STOP_TIMEOUT;
        while matches!(self.child.try_wait(), Ok(None)) && Instant::now() < deadline {
            std::thread::sleep(POLL_INTERVAL);
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
