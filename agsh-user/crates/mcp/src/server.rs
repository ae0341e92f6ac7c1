//! Serves a run's verbs to an MCP client on standard input and output.

use std::os::fd::{AsFd as _, OwnedFd};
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
    #[error("cannot use the pipes to the MCP client")]
    Pipes(#[from] std::io::Error),
    #[error("the MCP client's handshake failed")]
    Handshake(#[from] Box<ServerInitializeError>),
    #[error("the MCP server stopped")]
    Stopped(#[from] tokio::task::JoinError),
}

/// Serves `verbs` until standard input is closed and every request has been answered, or until standard output is
/// closed. If `limit` is `None`, the maximum size of a result is chosen from the client's name.
pub async fn serve_stdio(verbs: impl Verbs, limit: Option<ResultLimit>) -> Result<(), Error> {
    let input = std::io::stdin().as_fd().try_clone_to_owned()?;
    let output = std::io::stdout().as_fd().try_clone_to_owned()?;
    tokio::select! {
        served = serve(verbs, limit, input, output) => served,
        () = hangup::stdout_closed() => Ok(()),
    }
}

pub(crate) async fn serve(
    verbs: impl Verbs,
    limit: Option<ResultLimit>,
    input: OwnedFd,
    output: OwnedFd,
) -> Result<(), Error> {
    let transport = PipeTransport::start(input, output)?;
    let output_failed = transport.output.failed();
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
