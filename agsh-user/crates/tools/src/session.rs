//! One MCP session with a server, over either transport. It has one request in flight at a time.

use std::sync::Arc;
use std::time::Duration;

use agsh_egress::RunEgress;
use hyper::header::HeaderValue;
use serde_json::{Value, json};

use crate::error::ToolError;
use crate::http::Http;
use crate::messages::Allowance;
use crate::stdio::Stdio;
use crate::tool::{self, Definitions};

/// The newest version that has a handshake, and the first that has none.
const VERSION: &str = "2025-11-25";
const SESSIONLESS_VERSION: &str = "2026-07-28";
const METHOD_NOT_FOUND: i32 = -32601;
const MAX_PAGES: usize = 64;

pub(crate) enum Transport {
    Stdio(Box<Stdio>),
    Http(Box<Http>),
}

pub(crate) struct Session {
    transport: Transport,
    /// The egress of the run that is calling.
    pub egress: Arc<RunEgress>,
    last_id: u64,
    is_sessionless: bool,
    /// Whether the server's tools must be listed before the next call.
    pub is_stale: bool,
}

fn client() -> Value {
    json!({ "name": "agsh", "version": env!("CARGO_PKG_VERSION") })
}

impl Session {
    pub(crate) fn new(transport: Transport, egress: Arc<RunEgress>) -> Self {
        Self { transport, egress, last_id: 0, is_sessionless: false, is_stale: true }
    }

    /// agsh declares no capability, so a server cannot have it ask a model or a person.
    pub(crate) async fn initialize(&mut self) -> Result<(), ToolError> {
        let params = json!({ "protocolVersion": VERSION, "capabilities": {}, "clientInfo": client() });
        let agreed = match self.request("initialize", params).await {
            Err(ToolError::Answered(_)) => None,
            answer => Some(answer?),
        };
        let version =
            agreed.as_ref().map_or(SESSIONLESS_VERSION, |agreed| agreed["protocolVersion"].as_str().unwrap_or(VERSION));
        if let Transport::Http(http) = &mut self.transport {
            http.version = HeaderValue::from_str(version).ok();
        }
        self.is_sessionless = agreed.is_none();
        if self.is_sessionless {
            return Ok(());
        }
        self.send(json!({ "method": "notifications/initialized" })).await
    }

    pub(crate) async fn list_tools(&mut self) -> Result<Definitions, ToolError> {
        let mut definitions = Definitions::new();
        let mut params = json!({});
        for _ in 0..MAX_PAGES {
            let mut page = self.request("tools/list", params).await?;
            tool::add_definitions(&mut definitions, page["tools"].take()).map_err(ToolError::broken)?;
            if !page["nextCursor"].is_string() {
                self.is_stale = false;
                return Ok(definitions);
            }
            params = json!({ "cursor": page["nextCursor"] });
        }
        Err(ToolError::broken(format_args!("its list of tools has over {MAX_PAGES} pages")))
    }

    /// Returns the request's result, which is an object.
    pub(crate) async fn request(&mut self, method: &str, mut params: Value) -> Result<Value, ToolError> {
        if self.is_sessionless {
            params["_meta"] = json!({
                "io.modelcontextprotocol/protocolVersion": SESSIONLESS_VERSION,
                "io.modelcontextprotocol/clientCapabilities": {},
                "io.modelcontextprotocol/clientInfo": client(),
            });
        }
        self.last_id += 1;
        self.send(json!({ "id": self.last_id, "method": method, "params": params })).await?;
        let mut allowance = Allowance::default();
        let mut answer = loop {
            let message = match &mut self.transport {
                Transport::Stdio(stdio) => stdio.receive(&mut allowance).await?,
                Transport::Http(http) => http.receive(&mut allowance).await?,
            };
            // An error about a message that the server could not take has no id, or a made-up one.
            let is_answer =
                message["id"] == self.last_id || (message["error"]["code"].is_number() && !message["id"].is_number());
            if message.get("method").is_none() && is_answer {
                break message;
            }
            self.handle(&message).await?;
        };
        if let Transport::Http(http) = &mut self.transport {
            http.close_reply().await;
        }
        match answer["result"].take() {
            result if result.is_object() => Ok(result),
            _ => Err(ToolError::Answered(answer["error"]["message"].as_str().unwrap_or("it gave no result").into())),
        }
    }

    /// Handles what a local server has sent since the last request. Fails if it has exited meanwhile.
    pub(crate) async fn catch_up(&mut self) -> Result<(), ToolError> {
        let mut allowance = Allowance::default();
        while let Transport::Stdio(stdio) = &mut self.transport
            && let Ok(message) = tokio::time::timeout(Duration::ZERO, stdio.receive(&mut allowance)).await
        {
            self.handle(&message?).await?;
        }
        Ok(())
    }

    async fn handle(&mut self, message: &Value) -> Result<(), ToolError> {
        self.is_stale |= message["method"] == "notifications/tools/list_changed";
        match (message["method"].as_str(), message.get("id")) {
            (Some("ping"), Some(id)) => self.send(json!({ "id": id, "result": {} })).await,
            (Some(_), Some(id)) => {
                self.send(
                    json!({ "id": id, "error": { "code": METHOD_NOT_FOUND, "message": "agsh only calls tools" } }),
                )
                .await
            }
            _ => Ok(()),
        }
    }

    async fn send(&mut self, mut message: Value) -> Result<(), ToolError> {
        message["jsonrpc"] = "2.0".into();
        match &mut self.transport {
            Transport::Stdio(stdio) => stdio.send(&message)?,
            Transport::Http(http) => http.send(&self.egress, &message).await?,
        }
        Ok(())
    }

    /// Tells the server that nobody waits for the last request any more.
    pub(crate) async fn cancel(&mut self) -> Result<(), ToolError> {
        self.send(json!({ "method": "notifications/cancelled", "params": { "requestId": self.last_id } })).await?;
        match &mut self.transport {
            Transport::Stdio(stdio) => stdio.flush().await?,
            Transport::Http(http) => http.close_reply().await,
        }
        Ok(())
    }

    /// Ends the session, and returns the end of a local server's standard error.
    pub(crate) async fn close(self) -> String {
        match self.transport {
            Transport::Stdio(stdio) => stdio.last_words().await,
            Transport::Http(_) => String::new(),
        }
    }
}
