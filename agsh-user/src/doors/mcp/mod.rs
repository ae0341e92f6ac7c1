//! The agent door for MCP clients, of both the `initialize` era and 2026-07-28. Only this module uses rmcp.

mod lines;
#[cfg(test)]
mod tests;
mod transport;

use std::io::{Read, Write};

use rmcp::model::{
    CacheScope, CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool, ToolAnnotations,
};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt as _};
use serde_json::{Map, Value};

use self::transport::Pipes;
use crate::broker::agent::{Outcome, VerbSpec};
use crate::hangup;

/// The same command line can start a run with other verbs, so a list must not be kept.
const LIST_TTL_MS: u64 = 0;

const INSTRUCTIONS: &str = "These tools work inside a sandbox whose manifest says what may be read, changed, run and \
    reached. A refusal names its rule and what to do next. The same rule holds for every tool and every command, so \
    trying another way to the same thing will not help.";

/// The verbs of one run.
pub trait Verbs: Send + Sync + 'static {
    fn list(&self) -> impl Future<Output = Result<Vec<VerbSpec>, String>> + Send;

    /// Gets every call, whether or not `verb` is listed. The future is dropped if the client cancels.
    fn call(&self, verb: String, arguments: Map<String, Value>) -> impl Future<Output = Outcome> + Send;
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot start the threads that talk to the MCP client")]
    Threads(#[from] std::io::Error),
    #[error("the MCP client's handshake failed")]
    Handshake(#[from] Box<ServerInitializeError>),
    #[error("the MCP server stopped")]
    Stopped(#[from] tokio::task::JoinError),
}

/// Serves `verbs` until standard input is closed and all that was read is answered, or standard output is closed.
pub async fn serve_stdio(verbs: impl Verbs) -> Result<(), Error> {
    tokio::select! {
        served = serve(verbs, std::io::stdin(), std::io::stdout()) => served,
        () = hangup::stdout_closed() => Ok(()),
    }
}

async fn serve(
    verbs: impl Verbs,
    input: impl Read + Send + 'static,
    output: impl Write + Send + 'static,
) -> Result<(), Error> {
    let pipes = Pipes::start(input, output)?;
    let output_failed = pipes.output_failed();
    let served = async {
        match Adapter(verbs).serve(pipes).await {
            Ok(service) => Ok(service.waiting().await.map(drop)?),
            // A client may leave without a word, or after only asking what is here.
            Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
            Err(cause) => Err(Box::new(cause).into()),
        }
    };
    tokio::select! {
        served = served => served,
        () = output_failed => Ok(()),
    }
}

struct Adapter<V>(V);

impl<V: Verbs> ServerHandler for Adapter<V> {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("agsh", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let verbs = self.0.list().await.map_err(|why| ErrorData::internal_error(why, None))?;
        Ok(ListToolsResult::with_all_items(verbs.into_iter().map(tool).collect())
            .with_ttl_ms(LIST_TTL_MS)
            .with_cache_scope(CacheScope::Private))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        tokio::select! {
            outcome = self.0.call(request.name.into(), request.arguments.unwrap_or_default()) => {
                Ok(result(outcome).into())
            }
            // rmcp sends no reply to a cancelled request.
            () = context.ct.cancelled() => Err(ErrorData::internal_error("the call was cancelled", None)),
        }
    }
}

fn tool(verb: VerbSpec) -> Tool {
    let hints = ToolAnnotations::new()
        .read_only(verb.read_only)
        .destructive(verb.destructive)
        .idempotent(verb.idempotent)
        .open_world(verb.open_world);
    Tool::new(verb.name, verb.description, verb.input_schema)
        .with_title(verb.title)
        .with_raw_output_schema(verb.output_schema.into())
        .with_annotations(hints)
}

fn result(outcome: Outcome) -> CallToolResult {
    let mut result = CallToolResult::success(vec![ContentBlock::text(outcome.text)]);
    result.is_error = Some(outcome.is_error);
    result.structured_content = Some(outcome.structured).filter(|value| !value.is_null());
    result
}
