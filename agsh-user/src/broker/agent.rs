//! The agent door's socket. `agsh mcp` speaks MCP to its client and this to the broker, so a client's
//! session outlasts a restart of the services.

use std::os::fd::AsFd as _;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio::io::AsyncReadExt as _;
use tokio::net::{UnixListener, UnixStream};

use super::Broker;
use super::run::Run;
use crate::peer::Peer;
pub use crate::verbs::VerbSpec;
use crate::{proto, wire};

/// The broker's first message on a connection: nothing, or why the caller is turned away.
pub type Greeting = Result<(), String>;

/// A connection carries one request at a time. Closing it cancels a call.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Answered with a list of [`VerbSpec`].
    List,
    /// Answered with an [`Outcome`].
    Call { verb: String, arguments: Map<String, Value> },
}

/// The answer to a call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub is_error: bool,
    /// Stands alone, since some clients show a model nothing else.
    pub text: String,
    /// An object, or null if there is no structured part.
    pub structured: Value,
}

impl Outcome {
    pub fn error(message: String) -> Self {
        Self { is_error: true, structured: serde_json::json!({ "message": message }), text: message }
    }
}

pub(super) async fn serve(listener: UnixListener, broker: Arc<Broker>) {
    loop {
        match listener.accept().await {
            Ok((connection, _)) => drop(tokio::spawn(converse(connection, Arc::clone(&broker)))),
            // Out of descriptors, most likely.
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

/// A caller is one of the run's own processes, or the `agsh mcp` that started it.
fn identify(connection: &UnixStream, broker: &Broker) -> Result<(Arc<Run>, proto::Process), String> {
    let peer = Peer::of(connection.as_fd()).map_err(|error| error.to_string())?;
    let run = broker.find(|record| record.uid == peer.uid && (record.holds(&peer) || record.caller == peer.process));
    let run =
        run.ok_or("this door is for runs, and the caller is not in one; start one with `agsh mcp --role NAME`")?;
    Ok((run, proto::Process { pid: peer.process.pid.cast_unsigned(), name: peer.name }))
}

async fn converse(mut connection: UnixStream, broker: Arc<Broker>) -> std::io::Result<()> {
    let admitted = identify(&connection, &broker).and_then(|(run, caller)| Ok((run.admit_connection()?, run, caller)));
    let greeting: Greeting = admitted.as_ref().map(drop).map_err(Clone::clone);
    wire::send_async(&mut connection, &greeting).await?;
    let Ok((_permit, run, caller)) = admitted else { return Ok(()) };
    let mut ended = run.ended.subscribe();
    loop {
        let next = async {
            let len = wire::receive_len(&mut connection).await?;
            std::io::Result::Ok((run.room_for(len).await, wire::receive_body(&mut connection, len).await?))
        };
        let (_room, request) = tokio::select! {
            biased;
            _ = ended.wait_for(|&ended| ended) => return Ok(()),
            next = next => next?,
        };
        match request {
            Request::List => {
                wire::send_async(&mut connection, &run.verbs().map(|verb| &verb.spec).collect::<Vec<_>>()).await?;
            }
            Request::Call { verb, arguments } => {
                let hung_up = async { drop(connection.read_u8().await) };
                let outcome = super::call::call(&broker.log, &run, &caller, &verb, &arguments, hung_up).await;
                wire::send_async(&mut connection, &outcome).await?;
            }
        }
    }
}
