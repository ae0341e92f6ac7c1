//! Carries an MCP server's calls to the broker's agent socket.

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tokio::net::UnixStream;

use super::mcp::Verbs;
use crate::broker::agent::{Greeting, Outcome, Request, VerbSpec};
use crate::error::lock;
use crate::wire;

/// How long a call waits for services that are down, as they are during a restart.
const PATIENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(100);

pub struct Bridge {
    socket: PathBuf,
    /// A connection that no call is using.
    idle: Mutex<Option<UnixStream>>,
}

impl Bridge {
    /// Fails unless the broker knows which run this process is of.
    pub async fn open(socket: PathBuf) -> Result<Self, String> {
        let bridge = Self { socket, idle: Mutex::default() };
        *lock(&bridge.idle) = Some(bridge.connect().await?);
        Ok(bridge)
    }

    async fn connect(&self) -> Result<UnixStream, String> {
        let deadline = tokio::time::Instant::now() + PATIENCE;
        loop {
            let greeted = async {
                let mut connection = UnixStream::connect(&self.socket).await?;
                let greeting: Greeting = wire::receive_async(&mut connection).await?;
                std::io::Result::Ok(greeting.map(|()| connection))
            };
            match greeted.await {
                Ok(answer) => return answer,
                Err(_) if tokio::time::Instant::now() < deadline => tokio::time::sleep(PAUSE).await,
                Err(error) => {
                    return Err(format!(
                        "agsh's services are not answering at {} ({error}); the run is still confined",
                        self.socket.display()
                    ));
                }
            }
        }
    }

    async fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T, String> {
        let mut idle = lock(&self.idle).take();
        // A broker that has gone since the last call fails the write, and has then seen nothing of this one.
        if let Some(connection) = &mut idle
            && wire::send_async(connection, request).await.is_err()
        {
            idle = None;
        }
        let mut connection = if let Some(connection) = idle {
            connection
        } else {
            let mut connection = self.connect().await?;
            wire::send_async(&mut connection, request)
                .await
                .map_err(|error| format!("cannot send the call: {error}"))?;
            connection
        };
        let lost =
            |error| format!("agsh's services stopped before they answered ({error}); the call may have taken effect");
        let answer = wire::receive_async(&mut connection).await.map_err(lost)?;
        lock(&self.idle).get_or_insert(connection);
        Ok(answer)
    }
}

impl Verbs for Bridge {
    async fn list(&self) -> Result<Vec<VerbSpec>, String> {
        self.ask(&Request::List).await
    }

    async fn call(&self, verb: String, arguments: Map<String, Value>) -> Outcome {
        self.ask(&Request::Call { verb, arguments }).await.unwrap_or_else(Outcome::error)
    }
}
