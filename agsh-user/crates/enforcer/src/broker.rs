//! Starts the broker as an unprivileged user, and stops it.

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

/// A broker that takes this long to start, or to read a batch, is replaced.
const SOCKET_TIMEOUT: Duration = Duration::from_mins(2);
/// How long the broker gets to exit by itself before it is killed.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The variables for the site's proxy and CA store, which are passed on from the enforcer's environment to the
/// broker's.
const EGRESS_VARIABLES: [&str; 6] =
    ["HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy", "SSL_CERT_FILE", "SSL_CERT_DIR"];

/// Reads the credentials that systemd passed to the services, which it limits to 1 MiB in all. Only the enforcer's user
/// can read those files, so the broker gets their contents in a message. One that is not UTF-8 is left out.
pub(crate) fn read_credentials() -> BTreeMap<String, String> {
    let mut credentials = BTreeMap::new();
    let Some(directory) = std::env::var_os("CREDENTIALS_DIRECTORY") else { return credentials };
    let Ok(entries) = std::fs::read_dir(directory) else { return credentials };
    for entry in entries.flatten() {
        if let Ok(name) = entry.file_name().into_string()
            && let Ok(value) = std::fs::read_to_string(entry.path())
        {
            credentials.insert(name, value);
        }
    }
    credentials
}

pub(crate) struct BrokerProcess {
    child: Child,
    /// The enforcer's end of the socket pair. The other end is the broker's standard input.
    pub socket: UnixStream,
}

impl BrokerProcess {
    fn spawn(installation: &Installation, home: &Home, account: BrokerAccount, arguments: &[&str]) -> Result<Self> {
        let (socket, brokers_end) = UnixStream::pair().context("cannot create a socket pair")?;
        socket.set_read_timeout(Some(SOCKET_TIMEOUT)).context("cannot set a timeout")?;
        socket.set_write_timeout(Some(SOCKET_TIMEOUT)).context("cannot set a timeout")?;
        let mut command = Command::new(installation.program(Binary::Broker));
        command.arg0(Binary::Broker.name()).args(arguments).current_dir("/");
        command.stdin(OwnedFd::from(brokers_end)).stdout(Stdio::null());
        command.env_clear();
        if let Some(dir) = &home.moved_to {
            command.env(HOME_VARIABLE, dir);
        }
        command.envs(std::env::vars_os().filter(|(name, _)| EGRESS_VARIABLES.iter().any(|passed| name == passed)));
        // An empty search list makes the resolver look up exactly the name that a manifest declared.
        command.env("LOCALDOMAIN", "");
        if geteuid().is_root() {
            // Setting the uid also drops the supplementary groups.
            command.uid(account.uid).gid(account.gid);
        }
        Ok(Self { child: command.spawn().context(format_args!("cannot start {}", Binary::Broker))?, socket })
    }

    /// Starts a broker only to have it validate the certificates and keys of the settings, which root does not parse.
    pub(crate) fn check(
        installation: &Installation,
        home: &Home,
        network: &Network,
        settings: &Settings,
    ) -> Result<()> {
        let broker = Self::spawn(installation, home, BrokerAccount::choose()?, &[CHECK_ARGUMENT])?;
        wire::send(&broker.socket, &(network, settings))
            .and_then(|()| broker.receive::<Result<(), String>>())
            .context("cannot have the broker check the settings")?
            .map_err(Error::new)
    }

    /// Starts a broker and passes it the listeners. Returns once the broker has opened the log.
    pub(crate) fn start(
        installation: &Installation,
        home: &Home,
        account: BrokerAccount,
        runtime: &Runtime,
        init: &BrokerInit,
    ) -> Result<Self> {
        let broker = Self::spawn(installation, home, account, &[])?;
        let failure = "the broker did not start";
        runtime.network.send_to(&broker.socket).context(failure)?;
        let doors = [runtime.human_door.as_fd(), runtime.agent_door.as_fd()];
        wire::send_with(&broker.socket, init, &doors).context(failure)?;
        broker.receive::<FromBroker>().context(failure)?;
        Ok(broker)
    }

    /// Receives one message. The broker is less trusted than root, so the number of values is limited as for a caller.
    pub(crate) fn receive<T: DeserializeOwned>(&self) -> std::io::Result<T> {
        wire::receive_at_most(&self.socket, wire::MAX_MESSAGE_BYTES)
    }
}

impl Drop for BrokerProcess {
    /// Stops the broker by closing its socket, and kills it if it has not exited within [`STOP_TIMEOUT`].
    fn drop(&mut self) {
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        // A broker that is stopped could not see the socket close.
        let _ = kill(Pid::from_raw(self.child.id().cast_signed()), Signal::SIGCONT);
        let deadline = Instant::now() + STOP_TIMEOUT;
        while matches!(self.child.try_wait(), Ok(None)) && Instant::now() < deadline {
            std::thread::sleep(POLL_INTERVAL);
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
