//! Claims, starts and discards the stored launches that users have left with the enforcer.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use agsh_api::async_socket::Socket;
use agsh_api::async_wire;
use agsh_api::proto::Terms;
use agsh_base::error::{Context as _, Error, Result};
use agsh_base::home::Home;
use agsh_base::text;
use agsh_base::text::quoted;
use agsh_ipc::launch::{Launch, Reply, Request, SILENCE_TIMEOUT, StoredLaunchAction};
use agsh_ipc::run::RunId;
use agsh_ipc::unattended::{LauncherCommand, Report};
use agsh_manifest::redacted;
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::mpsc;

use crate::error::ControlError;
use crate::principal::Principal;

/// How many words of a command [`Terms`] shows. The log gets the whole command when it runs.
const MAX_SHOWN_ARGUMENTS: usize = 32;

/// The connection to a process that carries out a stored launch as its user. Dropping this closes the connection.
pub struct UnattendedLauncher {
    reports: mpsc::Receiver<Report>,
    writer: OwnedWriteHalf,
}

impl UnattendedLauncher {
    /// Receives the launcher's next report. This is cancel-safe.
    pub async fn recv(&mut self) -> Report {
        self.reports
            .recv()
            .await
            .unwrap_or_else(|| Report::Failed("the process that acts for the user has stopped".into()))
    }

    /// Sends `input` to the run's standard input.
    pub async fn send(&mut self, input: &str) -> Result<()> {
        async_wire::send_async(&mut self.writer, &input).await.context("cannot reach the run")
    }
}

pub(crate) fn terms(launch: &Launch) -> Terms {
    Terms {
        command: launch.command.iter().take(MAX_SHOWN_ARGUMENTS).map(|word| text::clip(word)).collect(),
        workspace: text::from_os(&launch.sealed.workspace),
        manifest_sha256: redacted::sha256(&launch.sealed),
        enforcement: launch.tier.enforcement(&launch.sealed).into(),
        identity: launch.agent.as_ref().map(|agent| agent.name.clone()).unwrap_or_default(),
    }
}

/// Sends requests about stored launches to the enforcer's launch socket.
pub(crate) struct LaunchClient {
    socket: PathBuf,
}

impl LaunchClient {
    pub(crate) fn new(home: &Home) -> Self {
        Self { socket: home.launch_socket() }
    }

    async fn request(&self, uid: u32, id: RunId, action: StoredLaunchAction) -> Result<(Reply, Vec<OwnedFd>)> {
        self.send(&Request::StoredLaunch { uid, id, action }).await
    }

    /// Sends a request that starts a helper, and returns the socket to that.
    pub(crate) async fn start_helper(&self, request: &Request) -> Result<UnixStream> {
        let socket = self.send(request).await?.1.pop().ok_or_else(|| Error::new("the enforcer started no helper"))?;
        let socket = std::os::unix::net::UnixStream::from(socket);
        socket.set_nonblocking(true).and_then(|()| UnixStream::from_std(socket)).context("cannot reach the helper")
    }

    async fn send(&self, request: &Request) -> Result<(Reply, Vec<OwnedFd>)> {
        let asked = async {
            let enforcer = Socket::connect(&self.socket).await?;
            enforcer.send(request).await?;
            loop {
                let answer = tokio::time::timeout(SILENCE_TIMEOUT, enforcer.receive_with()).await??;
                if !matches!(answer.0, Reply::Heartbeat) {
                    return std::io::Result::Ok(answer);
                }
            }
        };
        match asked.await.context("cannot ask the enforcer")? {
            (Reply::Refused(reason) | Reply::Full(reason), _) => Err(Error::new(reason)),
            answer => Ok(answer),
        }
    }

    /// Claims a launch that `principal` has just stored. If the caller then cannot use it, it must call
    /// [`Self::discard`].
    pub(crate) async fn claim(&self, principal: &Principal, id: &str) -> Result<(RunId, Launch), ControlError> {
        if principal.token.is_some() {
            return Err(ControlError::Denied("only a caller on the local socket may say what runs as them".into()));
        }
        let unknown = |why: &str| ControlError::NotFound(format!("you have left no warrant {}: {why}", quoted(id)));
        let id = RunId::parse(id).ok_or_else(|| unknown("the command line leaves one"))?;
        let claimed = self.request(principal.uid, id, StoredLaunchAction::Claim).await;
        match claimed.map_err(|error| unknown(&error.to_string()))? {
            (Reply::Claimed(launch), _) => Ok((id, *launch)),
            _ => Err(unknown("the enforcer did not give it")),
        }
    }

    pub(crate) async fn discard(&self, uid: u32, id: RunId) {
        if let Err(error) = self.request(uid, id, StoredLaunchAction::Drop).await {
            tracing::warn!("{error}");
        }
    }

    /// Has the enforcer start an unattended launcher for a stored launch, and sends it `command`.
    pub(crate) async fn start(&self, uid: u32, id: RunId, command: &LauncherCommand) -> Result<UnattendedLauncher> {
        let socket = self.start_helper(&Request::StoredLaunch { uid, id, action: StoredLaunchAction::Start }).await?;
        let (mut reader, mut writer) = socket.into_split();
        let (sender, reports) = mpsc::channel(1);
        async_wire::send_async(&mut writer, command).await.context("cannot instruct the launcher")?;
        tokio::spawn(async move {
            let relay = async {
                while let Ok(report) = async_wire::receive_async(&mut reader).await {
                    if sender.send(report).await.is_err() {
                        break;
                    }
                }
            };
            tokio::select! {
                () = relay => {}
                () = sender.closed() => {}
            }
        });
        Ok(UnattendedLauncher { reports, writer })
    }
}
