//! Decides which connections to undeclared hosts wait for the person at the run's terminal, and what is asked for them.

use std::net::Ipv4Addr;

use agsh_common::net::NetRequest;
use agsh_common::net::flag::TCP;
use agsh_ipc::run::Tier;
use agsh_policy::{Access, Decision, Endpoint, Evaluator, HostName, Origin};
use serde_json::json;

use crate::context::RunContext;

/// Whether only a grant is missing, and the denial is no harmless probe.
fn is_undeclared(decision: &Decision) -> bool {
    !decision.allowed && !decision.by_deny && !decision.quiet && decision.request.is_some()
}

/// Waits for an answer about a DNS lookup that `decision` denies. A lookup does not say which port the program wants.
pub(crate) async fn lookup(run: &RunContext, name: &HostName, decision: &Decision) -> bool {
    is_undeclared(decision) && run.backend.hold(json!({ "net": { "connect": [format!("{name}:*")] } })).await
}

pub(crate) fn decide_connection(evaluator: &Evaluator, origin: &Origin) -> Decision {
    let address = match &origin.host {
        Endpoint::Name(name) if name.is_localhost() => Ipv4Addr::LOCALHOST.into(),
        Endpoint::Name(name) => return evaluator.decide_name(name, TCP, origin.port),
        Endpoint::Address(address) => *address,
    };
    evaluator.decide(&Access::Net(NetRequest::connect(TCP, address.into(), origin.port)))
}

/// Waits for an answer about a connection through the proxy, if no rule covers it. Loopback is left out, since the run
/// may be listening there itself.
pub(crate) async fn connection(run: &RunContext, origin: &Origin) {
    let Ok(evaluator) = run.evaluator() else { return };
    if !origin.host.is_loopback() && is_undeclared(&decide_connection(&evaluator, origin)) {
        // A live run of the Landlock tier can gain only HTTP rules.
        let rules = match run.tier {
            Tier::Bpf => json!({ "connect": [format!("{}:{}", origin.host, origin.port)] }),
            Tier::Landlock => json!({ "http": [{ "url": origin.to_string(), "methods": ["*"] }] }),
        };
        run.backend.hold(json!({ "net": rules })).await;
    }
}
