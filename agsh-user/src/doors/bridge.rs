//! Carries an MCP server's calls to the broker's agent socket.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::net::UnixStream;
use tokio::sync::watch;

use super::mcp::{Teller, Verbs};
use crate::broker::agent::{Greeting, Object, Outcome, Reply, Request, VerbSpec, check_arguments};
use crate::error::lock;
use crate::wire;

/// How long a call waits for services that are down, as they are during a restart.
const PATIENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(100);

pub struct Bridge {
    socket: PathBuf,
    /// A connection that no call is using.
    idle: Mutex<Option<UnixStream>>,
    changes: watch::Sender<()>,
}

impl Bridge {
    /// Fails unless the broker knows which run this process is of.
    pub async fn open(socket: PathBuf) -> Result<Self, String> {
        let bridge = Self { idle: Mutex::new(Some(connect(&socket).await?)), socket, changes: watch::Sender::new(()) };
        let mut connection = bridge.send(&Request::Watch { known: None }).await?;
        let known = receive(&mut connection).await?;
        *lock(&bridge.idle) = Some(connection);
        tokio::spawn(watch_verbs(bridge.socket.clone(), known, bridge.changes.clone()));
        Ok(bridge)
    }

    async fn send(&self, request: &Request) -> Result<UnixStream, String> {
        let idle = lock(&self.idle).take();
        // A broker that has gone since the last call fails the write, and has then seen nothing of this one.
        if let Some(mut connection) = idle
            && wire::send_async(&mut connection, request).await.is_ok()
        {
            return Ok(connection);
        }
        send_anew(&self.socket, request).await
    }

    async fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T, String> {
        let mut connection = self.send(request).await?;
        let answer = receive(&mut connection).await?;
        lock(&self.idle).get_or_insert(connection);
        Ok(answer)
    }

    async fn try_call(&self, request: &Request, progress: Option<Teller>) -> Result<Outcome, String> {
        let mut connection = self.send(request).await?;
        loop {
            match (receive(&mut connection).await?, &progress) {
                (Reply::Progress(news), Some(teller)) => drop(teller.send_replace(news)),
                (Reply::Progress(_), None) => {}
                (Reply::Done(outcome), _) => {
                    lock(&self.idle).get_or_insert(connection);
                    return Ok(outcome);
                }
            }
        }
    }
}

async fn connect(socket: &Path) -> Result<UnixStream, String> {
    let deadline = tokio::time::Instant::now() + PATIENCE;
    loop {
        let greeted = async {
            let mut connection = UnixStream::connect(socket).await?;
            let greeting: Greeting = wire::receive_async(&mut connection).await?;
            std::io::Result::Ok(greeting.map(|()| connection))
        };
        match greeted.await {
            Ok(answer) => return answer,
            Err(_) if tokio::time::Instant::now() < deadline => tokio::time::sleep(PAUSE).await,
            Err(error) => {
                return Err(format!(
                    "agsh's services are not answering at {} ({error}); the run is still confined",
                    socket.display()
                ));
            }
        }
    }
}

async fn send_anew(socket: &Path, request: &Request) -> Result<UnixStream, String> {
    let mut connection = connect(socket).await?;
    wire::send_async(&mut connection, request).await.map_err(|error| format!("cannot send the call: {error}"))?;
    Ok(connection)
}

async fn receive<T: DeserializeOwned>(connection: &mut UnixStream) -> Result<T, String> {
    let lost =
        |error| format!("agsh's services stopped before they answered ({error}); the call may have taken effect");
    wire::receive_async(connection).await.map_err(lost)
}

/// Marks `changes` whenever the run's verbs change, whatever becomes of the services meanwhile.
async fn watch_verbs(socket: PathBuf, mut known: Vec<String>, changes: watch::Sender<()>) {
    loop {
        let request = Request::Watch { known: Some(known.clone()) };
        match async { receive(&mut send_anew(&socket, &request).await?).await }.await {
            Ok(verbs) => {
                known = verbs;
                changes.send_replace(());
            }
            Err(_) => tokio::time::sleep(10 * PAUSE).await,
        }
    }
}

impl Verbs for Bridge {
    async fn list(&self) -> Result<Vec<VerbSpec>, String> {
        self.ask(&Request::List).await
    }

    async fn vouch(&self, token: &str) -> Result<(), String> {
        self.ask(&Request::Vouch { token: token.into() }).await?
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    async fn call(&self, verb: String, arguments: Object, progress: Option<Teller>) -> Outcome {
        if let Err(why) = check_arguments(&arguments) {
            return Outcome::error(why);
        }
        let request = Request::Call { verb, arguments, progress: progress.is_some() };
        self.try_call(&request, progress).await.unwrap_or_else(Outcome::error)
    }
}
