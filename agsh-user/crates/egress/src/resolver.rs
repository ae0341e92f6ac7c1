//! Resolves the names that a run's manifest declares, and refuses all others.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs as _};
use std::sync::Arc;
use std::time::Duration;

use agsh_api::proto::NameLookup;
use agsh_api::proto::event::Kind;
use agsh_base::error::Context as _;
use agsh_common::net::NetRequest;
use agsh_common::net::flag::TCP;
use agsh_ipc::batch::AllowAddresses;
use agsh_ipc::run::Tier;
use agsh_policy::network::is_public;
use agsh_policy::{Access, Endpoint, Evaluator, HostName, Origin, Ports};
use tokio::sync::Semaphore;

use crate::context::RunContext;
use crate::hold;
use crate::request::{ABANDONED, Fault, Via};

/// The most concurrent queries that one run may have at the host's resolver.
const MAX_LOOKUPS: usize = 16;
/// The timeout of a lookup. It is longer than the C library's default, so that the library's own error comes first.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(25);
/// The most addresses of each family that are taken from an answer. This many always fit in a 512-byte DNS message.
const MAX_ADDRESSES: usize = 8;
pub(super) const LOCALHOST: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// What a lookup is for.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    /// A DNS question: `Some(true)` for A records, `Some(false)` for AAAA records, and `None` for any other type.
    Question(Option<bool>),
    Connection {
        protocol: u32,
        port: u16,
    },
}

/// The pending `name_lookup` event of a lookup. A name can leak data, so the event is logged on drop if the client
/// disconnects before the answer.
pub(super) struct LookupEvent {
    pub event: NameLookup,
    run: Option<Arc<RunContext>>,
    via: Via,
}

impl LookupEvent {
    pub(crate) fn new(run: &Arc<RunContext>, name: String, record_type: &str, via: Via) -> Self {
        let event =
            NameLookup { name, record_type: record_type.into(), via: via.name().into(), ..NameLookup::default() };
        Self { event, run: Some(Arc::clone(run)), via }
    }

    /// Logs the result of the lookup, and then returns it.
    pub(crate) async fn finish(mut self, found: Result<Vec<IpAddr>, Fault>) -> Result<Vec<IpAddr>, Fault> {
        let Some(run) = self.run.take() else { return found };
        let mut event = std::mem::take(&mut self.event);
        match &found {
            Ok(addresses) => event.addresses = addresses.iter().map(ToString::to_string).collect(),
            Err(fault) => (event.denial, event.error) = run.explain(fault, "resolve", self.via),
        }
        event.quiet = matches!(&found, Err(Fault::Denied(decision)) if decision.quiet);
        run.log(Kind::NameLookup(event)).await?;
        found
    }
}

impl Drop for LookupEvent {
    fn drop(&mut self) {
        if let Some(run) = self.run.take() {
            let event = NameLookup { error: ABANDONED.into(), ..std::mem::take(&mut self.event) };
            // `log` starts the write itself, so its future need not be awaited.
            drop(run.log(Kind::NameLookup(event)));
        }
    }
}

/// Looks names up for one run.
pub(crate) struct Resolver {
    pub run: Arc<RunContext>,
    has_proxy: bool,
    lookups: Arc<Semaphore>,
}

impl Resolver {
    pub(crate) fn new(run: Arc<RunContext>, has_proxy: bool) -> Self {
        Self { run, has_proxy, lookups: Arc::new(Semaphore::new(MAX_LOOKUPS)) }
    }

    /// Queries the host's resolver, which follows CNAMEs and honours the host's `/etc/hosts`.
    pub(super) async fn query_host_resolver(&self, name: &HostName) -> Result<Vec<IpAddr>, Fault> {
        if name.is_localhost() {
            return Ok(LOCALHOST.into());
        }
        self.run.check_log()?;
        let ask = async {
            let run_permit = Arc::clone(&self.lookups).acquire_owned().await;
            let user_permit = self.run.egress.lookups_of(self.run.uid).acquire_owned().await;
            let global_permit = Arc::clone(&self.run.egress.lookups).acquire_owned().await;
            let name = name.clone();
            // The blocking call cannot be cancelled, so its thread holds the permits until it returns.
            tokio::task::spawn_blocking(move || {
                let _permits = (run_permit, user_permit, global_permit);
                (name.as_str(), 0).to_socket_addrs()
            })
            .await
        };
        let timed_out = |_| Fault::TimedOut(format!("the host's resolver did not answer for {name}"));
        let found =
            tokio::time::timeout(LOOKUP_TIMEOUT, ask).await.map_err(timed_out)?.context("cannot look a name up")?;
        let found = found.map_err(|error| {
            let message = format!("cannot resolve {name}: {error}");
            // std exposes only the text of a `getaddrinfo` error. That text is never localized in this process.
            if message.contains("Temporary") || error.raw_os_error().is_some() {
                Fault::Failed(message)
            } else {
                Fault::Unknown(message)
            }
        })?;
        let mut addresses: Vec<IpAddr> = Vec::new();
        for address in found.map(|address| address.ip().to_canonical()) {
            let of_its_family = addresses.iter().filter(|other| other.is_ipv4() == address.is_ipv4()).count();
            if of_its_family < MAX_ADDRESSES && !addresses.contains(&address) {
                addresses.push(address);
            }
        }
        Ok(addresses)
    }

    /// Returns the addresses at which the run may reach `name` directly, and logs the lookup. The kernel allows them by
    /// the time this returns.
    pub(super) async fn resolve(
        &self,
        name: &HostName,
        purpose: Purpose,
        record_type: &str,
        via: Via,
    ) -> Result<Vec<IpAddr>, Fault> {
        let mut lookup = LookupEvent::new(&self.run, name.to_string(), record_type, via);
        let mut found = self.check_and_resolve(name, purpose, &mut lookup.event.rule).await;
        if let (Err(Fault::Denied(decision)), Purpose::Question(Some(_))) = (&found, purpose)
            && lookup.event.rule.is_empty()
            && hold::lookup(&self.run, name, decision).await
        {
            found = self.check_and_resolve(name, purpose, &mut lookup.event.rule).await;
        }
        lookup.finish(found).await
    }

    /// Does the work of [`Self::resolve`], and sets `rule` to the rule that allowed the lookup.
    async fn check_and_resolve(
        &self,
        name: &HostName,
        purpose: Purpose,
        rule: &mut String,
    ) -> Result<Vec<IpAddr>, Fault> {
        let evaluator = self.run.latest_evaluator().await?;
        let vault = self.run.vault()?;
        let host = Endpoint::Name(name.clone());
        let bound = |secret: &str| vault.origins(secret);
        let proxied = |port| evaluator.sealed().http.iter().find(|rule| rule.is_for_host(&host, port, &bound));
        // A secret's owner may change its origins at any time, so the kernel's table cannot include them. Their ports
        // are excluded here instead.
        let secrets = evaluator.sealed().http.iter().filter_map(|rule| rule.secret()).flat_map(bound);
        let proxied_ports: Vec<u16> =
            secrets.map(|origin| origin.port).filter(|&port| proxied(Some(port)).is_some()).collect();
        let ports = evaluator.sealed().ports_of(name).without_tcp(&proxied_ports);

        let (decision, ports) = match purpose {
            Purpose::Question(family) => {
                let declared = evaluator.observed().unwrap_or(&evaluator).sealed();
                if declared.ports_of(name).without_tcp(&proxied_ports).is_empty()
                    && self.has_proxy
                    && let Some(gateway) = &self.run.gateway
                    && let Some(http) = proxied(None)
                {
                    // Answer with the gateway's address, so that a program that ignores HTTPS_PROXY reaches the proxy
                    // too.
                    *rule = http.cite();
                    let wants_ipv4 = family == Some(true);
                    return Ok(if wants_ipv4 { vec![IpAddr::V4(*gateway.address.ip())] } else { Vec::new() });
                }
                (evaluator.decide_lookup(name), ports)
            }
            Purpose::Connection { protocol, port } => {
                let mut decision = evaluator.decide_name(name, protocol, port);
                if decision.allowed
                    && protocol == TCP
                    && let Some(http) = proxied(Some(port))
                {
                    decision.refuse_as_proxied(http);
                }
                (decision, Ports::of(protocol, (port, port)))
            }
        };
        if !decision.allowed {
            return Err(Fault::Denied(Box::new(decision)));
        }
        *rule = decision.rule;
        let mut addresses = match purpose {
            Purpose::Question(None) => return Ok(Vec::new()),
            _ => self.query_host_resolver(name).await?,
        };
        let mut refusal = None;
        addresses.retain(|&address| match evaluator.decide_answer(address, &ports) {
            Some(decision) => {
                refusal.get_or_insert((address, decision));
                false
            }
            None => true,
        });
        if addresses.is_empty()
            && let Some((address, mut decision)) = refusal
        {
            let private = if decision.by_deny { "" } else { ", a private address, which needs a rule of its own" };
            decision.message = format!(
                "agsh denied the lookup of {name}: it leads to {address}{private}. {}",
                decision.message.replacen("agsh", "It", 1)
            );
            return Err(Fault::Denied(Box::new(decision)));
        }
        if let Purpose::Question(Some(wants_ipv4)) = purpose {
            addresses.retain(|address| address.is_ipv4() == wants_ipv4);
        }
        // The kernel must also be told what the layers make of a name, whatever its addresses are.
        let has_layers = !evaluator.sealed().programs.is_empty() || !evaluator.sealed().switches.is_empty();
        if self.run.tier == Tier::Bpf && addresses.iter().any(|&address| has_layers || is_public(address)) {
            let seconds = self.run.settings()?.admit_seconds;
            self.run
                .backend
                .allow_addresses(AllowAddresses {
                    run: self.run.id,
                    name: name.clone(),
                    addresses: addresses.clone(),
                    proxied_ports,
                    seconds,
                })
                .await;
        }
        Ok(addresses)
    }

    /// Returns the addresses that the run's worker should try for a connection to `host`.
    pub(super) async fn locate_for(
        &self,
        protocol: u32,
        host: &Endpoint,
        port: u16,
        via: Via,
    ) -> Result<Vec<SocketAddr>, Fault> {
        let addresses = match host {
            Endpoint::Name(name) if !name.is_localhost() => {
                self.resolve(name, Purpose::Connection { protocol, port }, "", via).await?
            }
            Endpoint::Name(_) => self.filter_addresses(protocol, &LOCALHOST, port)?,
            Endpoint::Address(address) => self.filter_addresses(protocol, &[*address], port)?,
        };
        // In the bpf tier, the kernel throws these switches at the connection itself.
        if self.run.tier == Tier::Landlock {
            let origin = Origin { host: host.clone(), port, secure: false };
            let thrown = self.run.evaluator()?.sealed().switches_that(|switch| switch.is_thrown_by_connecting(&origin));
            self.run.backend.throw(thrown, "connect", format!("{host}:{port}")).await?;
        }
        Ok(addresses.into_iter().map(|address| SocketAddr::new(address, port)).collect())
    }

    /// Keeps the addresses that a rule allows, and those at which the run may itself be listening. For the latter, the
    /// sandbox makes the final decision.
    fn filter_addresses(&self, protocol: u32, addresses: &[IpAddr], port: u16) -> Result<Vec<IpAddr>, Fault> {
        let evaluator = self.run.evaluator()?;
        let decide =
            |address: IpAddr| evaluator.decide(&Access::Net(NetRequest::connect(protocol, address.into(), port)));
        let is_allowed = |address: &IpAddr| {
            let decision = decide(*address);
            // Dropping the network leaves the run's own listeners reachable, and only the hooks can tell those.
            let may_be_own =
                !decision.by_deny || (self.run.tier == Tier::Bpf && ["after", "programs"].contains(&decision.source()));
            decision.allowed || (may_be_own && may_listen(&evaluator, protocol, *address, port))
        };
        let passed: Vec<_> = addresses.iter().copied().filter(is_allowed).collect();
        if passed.is_empty()
            && let Some(first) = addresses.first()
        {
            return Err(Fault::Denied(Box::new(decide(*first))));
        }
        Ok(passed)
    }
}

fn may_listen(evaluator: &Evaluator, protocol: u32, address: IpAddr, port: u16) -> bool {
    let may_bind = |local: IpAddr| {
        [port, 0]
            .into_iter()
            .any(|port| evaluator.decide(&Access::Net(NetRequest::listen(protocol, local.into(), port))).allowed)
    };
    let wildcards = [IpAddr::V4(Ipv4Addr::UNSPECIFIED), IpAddr::V6(Ipv6Addr::UNSPECIFIED)];
    (address.is_loopback() && wildcards.into_iter().any(may_bind)) || may_bind(address)
}
