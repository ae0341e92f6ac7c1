//! Presents a run's verbs as MCP tools, to one client on any transport.

use std::sync::{Arc, Once};

use agsh_api::agent_socket::Outcome;
use agsh_api::result_limit::ResultLimit;
use agsh_api::verb_spec::{Media, VerbSpec};
use rmcp::model::{
    CacheScope, CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ProgressNotificationParam, ProgressToken, ServerCapabilities, ServerConfig,
    SubscriptionFilter, Tool, ToolAnnotations,
};
use rmcp::service::{NotificationContext, RequestContext, SubscriptionContext};
use rmcp::{ErrorData, Peer, RoleServer, ServerHandler};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::verbs::{Client, Verbs};

/// Clients must not cache the tool list, because the same command line can start a run with different verbs.
const LIST_TTL_MS: u64 = 0;

const INSTRUCTIONS: &str = "These tools work inside a sandbox whose manifest says what may be read, changed, run and \
    reached. A refusal names its rule and what to do next. The same rule holds for every tool and every command, so \
    trying another way to the same thing will not help. Relative paths start at the session's cwd. A list comes with \
    a `handle`: give that as the `path` of a read-only tool to call it for every item.";

pub(crate) struct Adapter<V> {
    verbs: Arc<V>,
    /// The maximum size of a result. If `None`, it is chosen from the client's name.
    limit: Option<ResultLimit>,
    /// Stops the tasks that send `tools/list_changed`, which would otherwise never end.
    shutdown: CancellationToken,
    /// Ensures that only one such task is spawned, even if the client repeats `notifications/initialized`.
    list_notifier: Once,
}

impl<V> Adapter<V> {
    pub(crate) fn new(verbs: Arc<V>, limit: Option<ResultLimit>, parent_shutdown: &CancellationToken) -> Self {
        Self { verbs, limit, shutdown: parent_shutdown.child_token(), list_notifier: Once::new() }
    }
}

impl<V> Drop for Adapter<V> {
    fn drop(&mut self) {
        self.shutdown.cancel();
    }
}

impl<V: Verbs> ServerHandler for Adapter<V> {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().enable_tool_list_changed().build())
            .with_server_info(Implementation::new("agsh", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    /// Starts sending `tools/list_changed`. Clients that use `initialize` expect it without subscribing.
    async fn on_initialized(&self, context: NotificationContext<RoleServer>) {
        self.list_notifier.call_once(|| {
            let mut changes = self.verbs.changes();
            tokio::spawn(self.shutdown.clone().run_until_cancelled_owned(async move {
                while changes.changed().await.is_ok() {
                    if context.peer.notify_tool_list_changed().await.is_err() {
                        break;
                    }
                }
            }));
        });
    }

    fn accepted_subscription_filter(&self, _: &SubscriptionFilter) -> Option<SubscriptionFilter> {
        Some(SubscriptionFilter::builder().tools_list_changed().build())
    }

    async fn listen(&self, context: SubscriptionContext) -> Result<(), ErrorData> {
        let mut changes = self.verbs.changes();
        loop {
            tokio::select! {
                // Sending fails if the client did not subscribe to this notification, which is harmless.
                Ok(()) = changes.changed() => {
                    let _ = context.sink().notify_tool_list_changed().await;
                }
                () = context.cancelled() => return Ok(()),
                () = self.shutdown.cancelled() => return Ok(()),
            }
        }
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let verbs = self.verbs.list().await.map_err(|why| ErrorData::internal_error(why, None))?;
        Ok(ListToolsResult::with_all_items(verbs.into_iter().map(to_mcp_tool).collect())
            .with_ttl_ms(LIST_TTL_MS)
            .with_cache_scope(CacheScope::Private))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let token = context.meta.get_progress_token();
        let (progress_sender, updates) = watch::channel(String::new());
        let by_name = || context.client_info().map(|client| ResultLimit::of_client(&client.name));
        let limit = self.limit.or_else(by_name).unwrap_or_default();
        let name =
            context.client_info().map(|client| format!("{} {}", client.name, client.version)).unwrap_or_default();
        let arguments = request.arguments.unwrap_or_default();
        // Without a token the sender goes unused, and `forward_progress` returns at once.
        let progress = if token.is_some() { Some(progress_sender) } else { None };
        let call = self.verbs.call(request.name.into(), arguments, Client { name, limit }, progress);
        // MCP forbids progress after the result, so wait for pending notifications to be sent as well.
        let call_with_progress = async { tokio::join!(call, forward_progress(updates, token, &context.peer)).0 };
        tokio::select! {
            outcome = call_with_progress => Ok(to_mcp_result(outcome).into()),
            // rmcp sends no reply to a cancelled request.
            () = context.ct.cancelled() => Err(ErrorData::internal_error("the call was cancelled", None)),
        }
    }
}

/// Sends each update to the client as a progress notification, until the call drops its sender.
async fn forward_progress(
    mut updates: watch::Receiver<String>,
    token: Option<ProgressToken>,
    client: &Peer<RoleServer>,
) {
    let Some(token) = token else { return };
    let mut count = 0.0;
    while updates.changed().await.is_ok() {
        count += 1.0;
        let notification =
            ProgressNotificationParam::new(token.clone(), count).with_message(updates.borrow_and_update().clone());
        if client.notify_progress(notification).await.is_err() {
            return;
        }
    }
}

/// Converts a verb to an MCP tool. The tool list costs tokens in every model request, so annotations that do not apply
/// to the verb are omitted.
fn to_mcp_tool(verb: VerbSpec) -> Tool {
    let mut hints = ToolAnnotations::new().read_only(verb.read_only).open_world(verb.open_world);
    if !verb.read_only {
        hints.destructive_hint = Some(verb.destructive);
        if verb.idempotent {
            hints.idempotent_hint = Some(true);
        }
    }
    let tool = Tool::new(verb.name, verb.description, verb.input_schema).with_annotations(hints);
    // A tool with an output schema must return `structuredContent` in every result, and results with media have none.
    if verb.gives_media { tool } else { tool.with_raw_output_schema(verb.output_schema.into()) }
}

fn to_mcp_result(outcome: Outcome) -> CallToolResult {
    // Codex and other clients show the model only `structuredContent` if it is present, which would hide the media.
    let is_structured = outcome.media.is_none() && !outcome.structured.is_null();
    let media = outcome.media.map(|Media { media_type, base64 }| {
        if media_type.starts_with("audio/") {
            ContentBlock::audio(base64, media_type)
        } else {
            ContentBlock::image(base64, media_type)
        }
    });
    // Serializing a `Value` cannot fail.
    let text = outcome.text.unwrap_or_else(|| serde_json::to_string(&outcome.structured).unwrap_or_default());
    let mut result = CallToolResult::success([ContentBlock::text(text)].into_iter().chain(media).collect());
    result.is_error = Some(outcome.is_error);
    result.structured_content = if is_structured { Some(outcome.structured) } else { None };
    result
}
