//! Serves a run's verbs to an MCP client on standard input and output.

use std::io::{Read, Write};
use std::sync::Arc;

use agsh_api::result_limit::ResultLimit;
use rmcp::ServiceExt as _;
use rmcp::service::ServerInitializeError;

use crate::adapter::Adapter;
use crate::hangup;
use crate::transport::PipeTransport;
use crate::verbs::Verbs;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot start the threads that talk to the MCP client")]
    Threads(#[from] std::io::Error),
    #[error("the MCP client's handshake failed")]
    Handshake(#[from] Box<ServerInitializeError>),
    #[error("the MCP server stopped")]
    Stopped(#[from] tokio::task::JoinError),
}

/// Serves `verbs` until standard input is closed and every request has been answered, or until standard output is
/// closed. If `limit` is `None`, the maximum size of a result is chosen from the client's name.
pub async fn serve_stdio(verbs: impl Verbs, limit: Option<ResultLimit>) -> Result<(), Error> {
    tokio::select! {
        served = serve(verbs, limit, std::io::stdin(), std::io::stdout()) => served,
        () = hangup::stdout_closed() => Ok(()),
    }
}

pub(crate) async fn serve(
    verbs: impl Verbs,
    limit: Option<ResultLimit>,
    input: impl Read + Send + 'static,
    output: impl Write + Send + 'static,
) -> Result<(), Error> {
    let transport = PipeTransport::start(input, output)?;
    let output_failed = transport.output_failed();
    let served = async {
        match Adapter::new(Arc::new(verbs), limit, &transport.input_ended).serve(transport).await {
            Ok(service) => Ok(service.waiting().await.map(drop)?),
            // A client may disconnect without sending anything, or after only `server/discover`.
            Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
            Err(cause) => Err(Box::new(cause).into()),
        }
    };
    tokio::select! {
        served = served => served,
        () = output_failed => Ok(()),
    }
}
