//! Starts the broker without privileges.

use std::collections::BTreeMap;
use std::os::fd::{AsFd as _, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt as _;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, User, getegid, geteuid};

use super::messages::{FromBroker, Welcome};
use super::runtime::Runtime;
use crate::error::{Doing as _, Error, Result};
use crate::home::{HOME_VARIABLE, Home};
use crate::wire;

/// A broker that takes this long to start, or to make room for a batch, is replaced.
const LINE_TIMEOUT: Duration = Duration::from_mins(2);
/// How long it gets to stop by itself.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The site's proxy and CA store, which the broker takes from the services' own environment.
const EGRESS_VARIABLES: [&str; 6] =
    ["HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy", "SSL_CERT_FILE", "SSL_CERT_DIR"];

/// What systemd gave the services. Only their own user can read it, so the broker cannot. systemd bounds it at 1 MiB.
pub fn credentials() -> BTreeMap<String, String> {
    let entries = std::env::var_os("CREDENTIALS_DIRECTORY").and_then(|directory| std::fs::read_dir(directory).ok());
    let read = |entry: std::fs::DirEntry| {
        Some((entry.file_name().into_string().ok()?, std::fs::read_to_string(entry.path()).ok()?))
    };
    entries.into_iter().flatten().flatten().filter_map(read).collect()
}

/// Who the broker runs as.
#[derive(Clone, Copy)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
}

impl Account {
    /// Used where there is no user named `agsh`. Debian and systemd both leave this number unassigned.
    /// `nobody` would not do: whatever else runs as `nobody` could then rewrite the log.
    const RESERVED: u32 = 60_917;

    pub fn choose() -> Result<Self> {
        if !geteuid().is_root() {
            return Ok(Self { uid: geteuid().as_raw(), gid: getegid().as_raw() });
        }
        match User::from_name("agsh").doing("look up the user agsh")? {
            Some(user) if user.uid.is_root() => Err(Error("the user agsh has uid 0, and the broker must not".into())),
            Some(user) => Ok(Self { uid: user.uid.as_raw(), gid: user.gid.as_raw() }),
            None => match User::from_uid(Self::RESERVED.into()).doing("look up the broker's uid")? {
                Some(user) => Err(Error(format!(
                    "the broker's uid {} belongs to {}; give it its own with `useradd --system agsh`",
                    user.uid, user.name
                ))),
                None => Ok(Self { uid: Self::RESERVED, gid: Self::RESERVED }),
            },
        }
    }
}

pub struct BrokerProcess {
    child: Child,
    pub line: UnixStream,
}

impl BrokerProcess {
    /// Returns once the broker has opened the log.
    pub fn start(home: &Home, account: Account, runtime: &Runtime, welcome: &Welcome) -> Result<Self> {
        let (line, far_end) = UnixStream::pair().doing("create a socket pair")?;
        line.set_read_timeout(Some(LINE_TIMEOUT)).doing("set a timeout")?;
        line.set_write_timeout(Some(LINE_TIMEOUT)).doing("set a timeout")?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("agsh").args(["internal", "broker"]).current_dir("/");
        command.stdin(OwnedFd::from(far_end)).stdout(Stdio::null());
        command.env_clear().envs(home.moved_to.iter().map(|dir| (HOME_VARIABLE, dir)));
        command.envs(std::env::vars_os().filter(|(name, _)| EGRESS_VARIABLES.iter().any(|passed| name == passed)));
        // With no search list, the resolver asks only for the very name that a manifest declared.
        command.env("LOCALDOMAIN", "");
        if geteuid().is_root() {
            // This drops the supplementary groups too.
            command.uid(account.uid).gid(account.gid);
        }
        let broker = Self { child: command.spawn().doing("start the broker")?, line };
        drop(command);
        runtime
            .network
            .hand_over(&broker.line)
            .and_then(|()| {
                wire::send_with(&broker.line, welcome, &[runtime.human_door.as_fd(), runtime.agent_door.as_fd()])
            })
            .and_then(|()| wire::receive::<FromBroker>(&broker.line))
            .map_err(|_| Error("the broker did not start".into()))?;
        Ok(broker)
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
