//! A server of a run and its descendants. It starts on first use, and again after each failure.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use agsh_api::proto::ServerChanged;
use agsh_api::verb_spec::Object;
use agsh_base::error::Result;
use agsh_base::sync::lock;
use agsh_base::text;
use agsh_egress::{Requester, RunEgress};
use agsh_policy::{SealedManifest, ToolServer, split_tool_verb, tool_verb};
use serde_json::{Value, json};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, timeout};

use crate::error::ToolError;
use crate::http::Http;
use crate::pins::{PinFile, Pins};
use crate::session::{Session, Transport};
use crate::stdio::Stdio;
use crate::tool::{Definitions, Tool};

const DEFAULT_TIMEOUT: Duration = Duration::from_mins(1);
/// The least time for a server to start and list its tools. `npx` and `uvx` may have to download it first.
const START_TIMEOUT: Duration = Duration::from_mins(2);
/// How long a client's list of tools waits for the servers. A client gives up on the broker after ten seconds.
const LIST_TIMEOUT: Duration = Duration::from_secs(8);
const CANCEL_TIMEOUT: Duration = Duration::from_secs(2);

/// What the servers of one run need from the broker.
#[tonic::async_trait]
pub trait ServerBackend: Send + Sync {
    /// Starts a local server in its sandbox, and returns the descriptors of the worker's reply.
    async fn start(&self, server: &str) -> Result<Vec<OwnedFd>>;
    /// Returns the messages of the denials in a local server's sandbox since the last time.
    async fn denials(&self, server: &str) -> Vec<String>;
    async fn log(&self, change: ServerChanged) -> Result<()>;
}

/// The servers of a run that has no parent. Its descendants share them.
pub struct Servers {
    by_name: BTreeMap<String, Arc<Server>>,
    changed: watch::Sender<()>,
    /// How many switches the servers' sandboxes have. A child's further switches do not hold there.
    pub switches: usize,
}

pub struct Server {
    name: String,
    spec: ToolServer,
    backend: Arc<dyn ServerBackend>,
    pins: Arc<Pins>,
    pin_file: PinFile,
    /// Calls wait here for their turn. So a failure of the server costs only the call that has the lock.
    session: Arc<tokio::sync::Mutex<Option<Session>>>,
    catalog: Mutex<Catalog>,
    first_start: OnceLock<Instant>,
    changed: watch::Sender<()>,
}

#[derive(Default)]
struct Catalog {
    /// What the server has listed last. Until it has, the trusted tools are assumed.
    offered: Option<Definitions>,
    has_failed: bool,
    tools: Vec<Arc<Tool>>,
    /// The verbs of the tools that are new or have changed.
    withheld: Vec<String>,
}

impl Servers {
    pub fn new(sealed: &SealedManifest, uid: u32, pins: &Arc<Pins>, backend: &Arc<dyn ServerBackend>) -> Self {
        let changed = watch::Sender::default();
        let server = |(name, spec): (&String, &ToolServer)| {
            let server = Server {
                name: name.clone(),
                spec: spec.clone(),
                backend: Arc::clone(backend),
                pins: Arc::clone(pins),
                pin_file: pins.file_of(uid, name, spec, &sealed.workspace),
                session: Arc::default(),
                catalog: Mutex::default(),
                first_start: OnceLock::new(),
                changed: changed.clone(),
            };
            (name.clone(), Arc::new(server))
        };
        Self { by_name: sealed.servers.iter().map(server).collect(), changed, switches: sealed.switches.len() }
    }

    pub fn get(&self, name: &str) -> Option<&Arc<Server>> {
        self.by_name.get(name)
    }

    /// The receiver is told whenever the tools of a server change.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Starts those of the named servers that were never started, and waits a while for their tools.
    pub async fn warm_up(&self, names: impl Iterator<Item = &String>, egress: &Arc<RunEgress>) {
        let servers: Vec<_> = names.filter_map(|name| self.get(name)).collect();
        let Some(latest) = servers.iter().map(|server| server.start_once(egress)).max() else { return };
        let is_settled = |server: &&Arc<Server>| {
            let catalog = lock(&server.catalog);
            catalog.offered.is_some() || catalog.has_failed
        };
        let mut changes = self.changes();
        let _ =
            tokio::time::timeout_at(latest + LIST_TIMEOUT, changes.wait_for(|()| servers.iter().all(is_settled))).await;
    }

    /// Applies a change that a person has made to a server's pins.
    pub fn apply_pins(&self, file: &PinFile) {
        for server in self.by_name.values().filter(|server| server.pin_file.is_same_file(file)) {
            server.publish(file, None);
        }
    }
}

impl Server {
    pub fn tools(&self) -> Vec<Arc<Tool>> {
        lock(&self.catalog).tools.clone()
    }

    pub fn withholds(&self, verb: &str) -> bool {
        lock(&self.catalog).withheld.iter().any(|withheld| withheld == verb)
    }

    pub async fn denials(&self) -> Vec<String> {
        self.backend.denials(&self.name).await
    }

    fn start_once(self: &Arc<Self>, egress: &Arc<RunEgress>) -> Instant {
        *self.first_start.get_or_init(|| {
            if let Ok(file) = self.pin_file.load() {
                self.publish(&file, None);
            }
            let (server, egress) = (Arc::clone(self), Arc::clone(egress));
            tokio::spawn(async move { server.load(&egress).await });
            Instant::now()
        })
    }

    /// Returns once the server has listed its tools, and starts it for that if need be.
    pub async fn load(self: &Arc<Self>, egress: &Arc<RunEgress>) -> Result<(), ToolError> {
        if lock(&self.catalog).offered.is_some() {
            return Ok(());
        }
        self.take_turn(egress, None).await.map(drop)
    }

    /// Calls a tool, and returns its result as the server gave it. Dropping the future cancels the call.
    pub async fn call(
        self: &Arc<Self>,
        egress: &Arc<RunEgress>,
        tool: Arc<Tool>,
        arguments: Object,
    ) -> Result<Value, ToolError> {
        self.take_turn(egress, Some((tool, arguments))).await
    }

    /// A task of its own does the work, so that a caller who gives up does not end the server and lose its state.
    async fn take_turn(
        self: &Arc<Self>,
        egress: &Arc<RunEgress>,
        call: Option<(Arc<Tool>, Object)>,
    ) -> Result<Value, ToolError> {
        let mut session = Arc::clone(&self.session).lock_owned().await;
        let (server, egress) = (Arc::clone(self), Arc::clone(egress));
        let (mut caller, answer) = oneshot::channel();
        tokio::spawn(Requester::current().during(async move {
            let mut result = server.work(&mut session, &egress, call.as_ref(), &mut caller).await;
            if matches!(result, Err(ToolError::Expired)) {
                *session = None;
                result = server.work(&mut session, &egress, call.as_ref(), &mut caller).await;
            }
            if let Err(error) = &mut result {
                server.note_failure(&mut session, error).await;
            }
            let _ = caller.send(result);
        }));
        answer.await.map_err(ToolError::broken)?
    }

    async fn work<T>(
        &self,
        slot: &mut Option<Session>,
        egress: &Arc<RunEgress>,
        call: Option<&(Arc<Tool>, Object)>,
        caller: &mut oneshot::Sender<T>,
    ) -> Result<Value, ToolError> {
        let limit = self.spec.timeout_secs.map_or(DEFAULT_TIMEOUT, Duration::from_secs);
        let timed_out = |limit: Duration| {
            ToolError::broken(format_args!(
                "it did not answer within {} s (servers.{}.timeout)",
                limit.as_secs(),
                self.name
            ))
        };
        let start_limit = limit.max(START_TIMEOUT);
        let session = timeout(start_limit, self.prepare(slot, egress)).await.map_err(|_| timed_out(start_limit))??;
        let Some((tool, arguments)) = call.filter(|_| !caller.is_closed()) else { return Ok(Value::Null) };
        // The server may have listed other tools since the call was authorized.
        if !self.tools().contains(tool) {
            return Err(ToolError::Answered("the tool has changed, and was not called; see `agsh tools`".into()));
        }
        let request = session.request("tools/call", json!({ "name": tool.name, "arguments": arguments }));
        let answer = tokio::select! {
            answer = timeout(limit, request) => Some(answer.map_err(|_| timed_out(limit))?),
            () = caller.closed() => None,
        };
        let Some(answer) = answer else {
            return timeout(CANCEL_TIMEOUT, session.cancel())
                .await
                .map_err(|_| timed_out(CANCEL_TIMEOUT))?
                .map(|()| Value::Null);
        };
        // If this fails, the session stays stale, and the next call finds out.
        if session.is_stale && answer.is_ok() {
            let _ = timeout(CANCEL_TIMEOUT, self.list(session)).await;
        }
        answer
    }

    /// Returns a session whose tools are listed.
    async fn prepare<'a>(
        &self,
        slot: &'a mut Option<Session>,
        egress: &Arc<RunEgress>,
    ) -> Result<&'a mut Session, ToolError> {
        if let Some(session) = slot {
            session.egress = Arc::clone(egress);
            // A server that has exited between two calls costs none.
            if session.catch_up().await.is_err() {
                *slot = None;
            }
        }
        let session = if let Some(session) = slot {
            session
        } else {
            let transport = match self.spec.rule() {
                Some(rule) => Transport::Http(Box::new(Http::new(rule.clone()))),
                None => Transport::Stdio(Box::new(Stdio::new(self.backend.start(&self.name).await?)?)),
            };
            let session = slot.insert(Session::new(transport, Arc::clone(egress)));
            session.initialize().await?;
            session
        };
        if session.is_stale {
            self.list(session).await?;
        }
        Ok(session)
    }

    /// Lists the tools, and compares them with their pins. A first list is trusted.
    async fn list(&self, session: &mut Session) -> Result<(), ToolError> {
        let offered = session.list_tools().await?;
        session.is_stale = true;
        let _guard = self.pins.lock().await;
        let mut file = self.pin_file.load()?;
        let is_first = file.content.trusted.is_none();
        let trusted = file.content.trusted.get_or_insert_with(|| offered.clone());
        let mut withheld = offered.clone();
        withheld.retain(|name, definition| trusted.get(name) != Some(definition));
        let (action, named) = if is_first { ("pinned", &offered) } else { ("withheld", &withheld) };
        // A server could otherwise fill the log by announcing changes that it does not make.
        if is_first || (!withheld.is_empty() && lock(&self.catalog).offered.as_ref() != Some(&offered)) {
            let tools = named.keys().filter_map(|name| self.short_name(name)).collect();
            self.backend.log(ServerChanged { tools, ..self.change(action) }).await?;
        }
        if is_first || file.content.withheld != withheld {
            file.content.withheld = withheld;
            tokio::task::block_in_place(|| file.store())?;
        }
        self.publish(&file, Some(offered));
        session.is_stale = false;
        Ok(())
    }

    fn short_name(&self, tool: &str) -> Option<String> {
        Some(split_tool_verb(&tool_verb(&self.name, tool)?)?.1.into())
    }

    fn change(&self, action: &str) -> ServerChanged {
        ServerChanged { server: self.name.clone(), action: action.into(), ..ServerChanged::default() }
    }

    fn publish(&self, file: &PinFile, offered: Option<Definitions>) {
        let mut catalog = lock(&self.catalog);
        catalog.offered = offered.or(catalog.offered.take());
        let trusted = file.content.trusted.clone().unwrap_or_default();
        let mut tools: Vec<Arc<Tool>> = Vec::new();
        let mut withheld = Vec::new();
        for (name, definition) in catalog.offered.as_ref().unwrap_or(&trusted) {
            // Two names can give one verb. The first keeps it.
            let Some(verb) = tool_verb(&self.name, name).filter(|verb| tools.iter().all(|tool| tool.verb != *verb))
            else {
                continue;
            };
            if trusted.get(name) == Some(definition) {
                tools.push(Arc::new(Tool { name: name.clone(), verb, definition: definition.clone() }));
            } else {
                withheld.push(verb);
            }
        }
        (catalog.tools, catalog.withheld) = (tools, withheld);
        drop(catalog);
        self.changed.send_replace(());
    }

    /// Ends a session that is broken or has never listed its tools, and logs that.
    async fn note_failure(&self, session: &mut Option<Session>, error: &mut ToolError) {
        let is_usable = session.as_ref().is_some_and(|session| !session.is_stale);
        if is_usable && matches!(error, ToolError::Answered(_) | ToolError::Denied(_)) {
            return;
        }
        if let Some(session) = session.take() {
            let last_words = session.close().await;
            if let ToolError::Broken { detail, .. } = error {
                *detail = last_words;
            }
        }
        // What a server says before its first call cannot be a user's content, and is often the only clue.
        let is_starting = lock(&self.catalog).offered.is_none();
        let detail =
            if is_starting && !error.detail().is_empty() { format!(": {}", error.detail()) } else { String::new() };
        let _ = self
            .backend
            .log(ServerChanged { error: text::clip(&format!("{}{detail}", error.cause())), ..self.change("failed") })
            .await;
        lock(&self.catalog).has_failed = true;
        self.changed.send_replace(());
    }
}
