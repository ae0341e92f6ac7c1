//! The agent loop's MCP client. Like any other client, it starts an `agsh mcp` that joins the run.

use std::process::Stdio;

use agsh_api::agent_socket::{HEARTBEAT_INTERVAL, SILENT_ERROR};
use rmcp::model::{CallToolRequestParams, Tool};
use rmcp::service::RunningService;
use rmcp::{RoleClient, ServiceError, ServiceExt as _};
use serde_json::{Map, Value, json};
use tokio::process::{Child, Command};

use crate::agent::failure::{Failure, UNAVAILABLE};

pub(crate) struct Tools {
    client: RunningService<RoleClient, ()>,
    _server: Child,
}

pub(crate) struct Outcome {
    pub content: String,
    pub is_error: bool,
    pub fields: Value,
}

fn verbs_unavailable(cause: impl std::fmt::Display) -> Failure {
    Failure::new("verbs_unavailable", format!("cannot reach the run's verbs: {cause}"))
}

impl Tools {
    pub(crate) async fn join() -> Result<Self, Failure> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("agsh").arg("mcp").stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut server = command.spawn().map_err(verbs_unavailable)?;
        let pipes =
            server.stdout.take().zip(server.stdin.take()).ok_or_else(|| verbs_unavailable("it has no pipes"))?;
        Ok(Self { client: ().serve(pipes).await.map_err(verbs_unavailable)?, _server: server })
    }

    pub(crate) fn instructions(&self) -> String {
        self.client.peer_info().and_then(|server| server.instructions.clone()).unwrap_or_default()
    }

    /// Lists the tools, in OpenAI's function-calling format.
    pub(crate) async fn list(&self) -> Result<Vec<Value>, Failure> {
        let tools = self.client.list_all_tools().await.map_err(|error| match error {
            ServiceError::McpError(error) => verbs_unavailable(error.message),
            error => verbs_unavailable(error),
        })?;
        let function =
            |tool: Tool| json!({ "name": tool.name, "description": tool.description, "parameters": tool.input_schema });
        Ok(tools.into_iter().map(|tool| json!({ "type": "function", "function": function(tool) })).collect())
    }

    /// Completes when the broker stops responding. A model can legitimately send nothing for minutes, so a timeout on
    /// the model's reply could not detect a stuck broker.
    pub(crate) async fn until_broker_is_silent(&self) -> Failure {
        loop {
            tokio::time::sleep(HEARTBEAT_INTERVAL).await;
            if let Err(ServiceError::McpError(error)) = self.client.list_all_tools().await
                && error.message.starts_with(SILENT_ERROR)
            {
                return Failure::new(UNAVAILABLE, format!("cannot hear from the model gateway: {}", error.message));
            }
        }
    }

    pub(crate) async fn call(&self, name: &str, arguments: Map<String, Value>) -> Result<Outcome, Failure> {
        match self.client.call_tool(CallToolRequestParams::new(name.to_owned()).with_arguments(arguments)).await {
            Ok(result) => {
                let texts = result
                    .content
                    .iter()
                    .map(|block| block.as_text().map_or("[media that the loop does not pass on]", |it| &it.text));
                let content = texts.collect::<Vec<_>>().join("\n");
                let is_error = result.is_error == Some(true);
                if is_error && content.starts_with(SILENT_ERROR) {
                    return Err(verbs_unavailable(content));
                }
                Ok(Outcome { content, is_error, fields: result.structured_content.unwrap_or_default() })
            }
            Err(ServiceError::McpError(error)) => {
                Ok(Outcome { content: error.message.into(), is_error: true, fields: Value::Null })
            }
            Err(error) => Err(verbs_unavailable(error)),
        }
    }
}
