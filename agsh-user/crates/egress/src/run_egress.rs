//! One run's network access, as the broker and the verbs use it.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use agsh_api::proto::SupplyRequest;
use agsh_base::error::Error;
use agsh_ipc::run::RunRecord;
use agsh_policy::{Endpoint, HttpRule, Target};
use bytes::Bytes;
use http_body_util::{BodyExt as _, Full};
use hyper::header::{CONTENT_LENGTH, HeaderValue, USER_AGENT};
use hyper::{HeaderMap, Method, Response};

use crate::ca::RunCa;
use crate::connection::Pool;
use crate::context::{EgressBackend, RunContext};
use crate::dial::Connector;
use crate::exchange::HttpClient;
use crate::fetch::{self, Fetch, Fetched};
use crate::gateway::GatewayServer;
use crate::loans::Loans;
use crate::model::ModelGateway;
use crate::outgoing::{Outgoing, SecretChoice};
use crate::proxy::Proxy;
use crate::renewal;
use crate::request::{Body, Fault, Via};
use crate::resolver::Resolver;
use crate::shared::{self, Egress};
use crate::vault::Vault;

/// One run's resolver, HTTP client and gateway. The verbs use the first two directly. The run's programs reach them
/// through the gateway's sockets.
pub struct RunEgress {
    run: Arc<RunContext>,
    resolver: Arc<Resolver>,
    client: Arc<HttpClient>,
    gateway: Arc<GatewayServer>,
}

impl RunEgress {
    /// Sets up egress for a run, with blocking disk I/O. If the run has HTTP rules, the file of certificates that its
    /// programs must trust exists when this returns.
    pub fn open(egress: Arc<Egress>, record: &RunRecord, loans: Arc<Loans>, backend: Box<dyn EgressBackend>) -> Self {
        let run = Arc::new(RunContext::new(egress, record, loans, backend));
        let ca = if record.sealed.http.is_empty() {
            None
        } else {
            open_ca(&run).inspect_err(|error| tracing::error!("run {} has no proxy: {error}", run.id)).ok()
        };
        let resolver = Arc::new(Resolver::new(Arc::clone(&run), ca.is_some()));
        let connector = Connector { run: Arc::clone(&run), resolver: Arc::clone(&resolver) };
        let client = Arc::new(HttpClient { run: Arc::clone(&run), connector });
        let proxy = Arc::new(Proxy {
            run: Arc::clone(&run),
            ca,
            resolver: Arc::clone(&resolver),
            client: Arc::clone(&client),
            model: ModelGateway::new(Arc::clone(&run), Arc::clone(&client)),
        });
        let gateway = Arc::new(GatewayServer { run: Arc::clone(&run), resolver: Arc::clone(&resolver), proxy });
        Self { run, resolver, client, gateway }
    }

    /// Cancels the run's lookups and requests, waits for their events to be logged, and deletes the run's CA.
    pub async fn close(&self) {
        self.run.close().await;
        RunCa::remove(&self.run.egress.home, self.run.id);
    }

    /// Starts serving the gateway's TCP listener and UDP socket, which the worker passes in that order. They are served
    /// until the run ends.
    pub fn serve(&self, sockets: Vec<OwnedFd>) -> Result<(), Error> {
        self.gateway.serve(sockets)
    }

    pub fn loans(&self) -> &Arc<Loans> {
        &self.run.loans
    }

    /// Takes the value of a lent secret from the run's caller. If the value was an OAuth token that had to be
    /// refreshed, returns the token server's reply. The future must not be cancelled.
    pub async fn supply(&self, request: SupplyRequest) -> Result<Vec<u8>, String> {
        renewal::supply(self.client.connector.clone(), request).await.map(Vec::from)
    }

    /// Returns the current secrets of the run's user, and those that are lent to the run.
    pub fn vault(&self) -> Result<Arc<Vault>, Error> {
        self.run.vault()
    }

    /// Makes an HTTP request for a verb. Dropping the future closes the connection.
    pub async fn fetch(&self, request: Fetch) -> Result<Fetched, Fault> {
        self.run.wait_for_loans().await;
        self.run.while_open(Box::pin(fetch::fetch(&self.client, request))).await
    }

    /// Posts a message to a remote MCP server, under that server's own rule. No redirect is followed.
    pub async fn post_to_server(
        &self,
        rule: &HttpRule,
        mut headers: HeaderMap,
        message: Bytes,
    ) -> Result<Response<Body>, Fault> {
        headers.insert(CONTENT_LENGTH, message.len().into());
        headers.insert(USER_AGENT, HeaderValue::from_static(shared::USER_AGENT));
        let outgoing = Outgoing {
            method: Method::POST,
            target: Target::parse(&rule.written.url).map_err(Fault::Invalid)?,
            headers,
            body: Full::new(message).map_err(Into::into).boxed(),
            secret: SecretChoice::OfRule(Box::new(rule.clone())),
            via: Via::Server,
            upgrade: None,
        };
        self.run.wait_for_loans().await;
        self.run.while_open(Box::pin(self.client.exchange(outgoing, &Pool::default()))).await
    }

    /// Returns the addresses that the run's worker should try, when a verb opens a socket to `host`.
    pub async fn locate(&self, protocol: u32, host: &Endpoint, port: u16) -> Result<Vec<SocketAddr>, Fault> {
        let _permit = self.run.acquire_permit()?;
        self.run.while_open(self.resolver.locate_for(protocol, host, port, Via::Verb)).await
    }
}

fn open_ca(run: &RunContext) -> Result<RunCa, Error> {
    let trust = run.egress.trust.get(run.settings()?)?;
    RunCa::open(&run.egress.home, run.id, &trust.pem)
}
