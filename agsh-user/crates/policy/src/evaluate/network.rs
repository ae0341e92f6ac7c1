//! Evaluates host names, which the kernel never sees, and the addresses that they resolve to.

use std::net::{IpAddr, SocketAddr};

use agsh_base::text;
use agsh_common::net::NetRequest;
use agsh_common::net::flag::{TCP, UDP};
use agsh_patterns::names::HostName;
use agsh_patterns::ports::Ports;
use agsh_patterns::target::{Endpoint, Origin};

use crate::evaluate::decision::{Cause, Decision, NO_RULE, Query};
use crate::evaluate::evaluator::Evaluator;
use crate::evaluate::hits::{Hit, strongest_hit};
use crate::model::effect::Effect;
use crate::model::http::HttpRule;
use crate::model::rules::{Kind, Rule, ports_in};

/// The port to suggest for a denied DNS lookup, which does not say what port the program will use.
const GUESSED_PORT: u16 = 443;

/// Whether `address` is on the public Internet. Other addresses need a rule of their own, because whoever controls a
/// name could point it into the local network.
pub fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(v4) => !matches!(
            v4.octets(),
            [0 | 10 | 127 | 224..=255, ..]
                | [100, 64..=127, ..]
                | [169, 254, ..]
                | [172, 16..=31, ..]
                | [192, 168, ..]
                | [192, 0, 0, _]
                | [198, 18 | 19, ..]
        ),
        IpAddr::V6(v6) => match v6.octets() {
            // NAT64 and 6to4 each carry an IPv4 address.
            [0, 0x64, 0xff, 0x9b, 0, 0, 0, 0, 0, 0, 0, 0, a, b, c, d] | [0x20, 0x02, a, b, c, d, ..] => {
                is_public([a, b, c, d].into())
            }
            [first, ..] => first & 0xe0 == 0x20,
        },
    }
}

impl Evaluator {
    /// Returns the rules that match `name` at one or more of the `wanted` ports.
    fn name_hits(&self, name: &HostName, wanted: &Ports) -> Vec<Hit<'_>> {
        let mut hits = Vec::new();
        for list in &*self.sealed().lists {
            let carved = ports_in(&list.carve_outs, name);
            let applies = |rule: &&Rule| !ports_in([*rule], name).without(&carved).within(wanted).is_empty();
            hits.extend(list.rules.iter().filter(applies).map(|rule| Hit { list, rule, effect: Effect::default() }));
        }
        hits
    }

    fn decide_name_at(
        &self,
        name: &HostName,
        wanted: &Ports,
        (protocol, port): (u32, u16),
        target: Option<String>,
    ) -> Decision {
        let hits = self.name_hits(name, wanted);
        let open = self.sealed().ports_of(name);
        let is_open = !open.within(wanted).is_empty();
        let cause = match strongest_hit(&hits, |hit| hit.list.kind.restricts()) {
            _ if is_open => Cause::Granted(hits.iter().copied().rfind(|hit| hit.list.kind.grants())),
            Some(deny) => Cause::Denied(deny),
            None => Cause::NoGrant,
        };
        let entry = format!("{}{name}:{port}", if protocol == UDP { "udp://" } else { "" });
        let within_ceiling =
            self.sealed().ceiling.as_ref().is_none_or(|ceiling| ceiling.ports_of(name).contains(protocol, port));
        let target = target.unwrap_or_else(|| entry.clone());
        let query = Query { within_ceiling, ..Query::new("connect", target, Kind::Connect, entry) };
        query.into_decision(&cause, hits.iter().any(|hit| hit.list.kind == Kind::QuietConnect))
    }

    pub fn decide_name(&self, name: &HostName, protocol: u32, port: u16) -> Decision {
        self.decide_name_at(name, &Ports::of(protocol, (port, port)), (protocol, port), None)
    }

    /// Decides a DNS lookup, which is allowed if the run may reach `name` at any port.
    pub fn decide_lookup(&self, name: &HostName) -> Decision {
        self.decide_name_at(name, &Ports::of(TCP | UDP, (0, u16::MAX)), (TCP, GUESSED_PORT), Some(name.to_string()))
    }

    /// Checks `address` as a DNS answer for a name that is granted at `ports`. Returns a denial if it is usable at none
    /// of them. A public address is usable unless it is denied, and a private one also needs an address rule.
    pub fn decide_answer(&self, address: IpAddr, ports: &Ports) -> Option<Decision> {
        let rules: Vec<_> = self.sealed().net_rules().map(|(_, _, rule)| rule).collect();
        // The verdict changes only where a rule's port range begins or ends, so only those ports need to be tried.
        let edges: Vec<u16> =
            rules.iter().flat_map(|rule| [rule.first_port, rule.last_port.saturating_add(1)]).collect();
        let mut requests = ports.iter().flat_map(|(protocol, first, last)| {
            let ports = std::iter::once(first.max(1))
                .chain(edges.iter().copied())
                .filter(move |port| (first.max(1)..=last).contains(port));
            ports.map(move |port| NetRequest::connect(protocol, address.into(), port))
        });
        let is_open = |request: &NetRequest| {
            rules.iter().find(|rule| rule.matches(request)).map_or(is_public(address), |rule| !rule.denies())
        };
        let first = requests.next()?;
        if is_open(&first) || requests.any(|request| is_open(&request)) {
            return None;
        }
        Some(self.decide_address(&first, |_| true))
    }

    /// Checks whether the broker may connect to `address` for a request to `host` that `rule` allows. Returns the
    /// denial if it may not.
    pub fn decide_dial(&self, rule: &HttpRule, host: &Endpoint, address: SocketAddr) -> Option<Decision> {
        let request = NetRequest::connect(TCP, address.ip().into(), address.port());
        let mut decision = self.decide_address(&request, |kind| kind != Kind::Proxied);
        let named_outright = host.is_loopback() || matches!(host, Endpoint::Address(_));
        if decision.allowed
            || (!decision.by_deny && (named_outright || is_public(address.ip()) || rule.may_dial(&request)))
        {
            return None;
        }
        if !decision.by_deny {
            let ip = address.ip();
            decision.suggestion = None;
            decision.request = None;
            decision.message = format!(
                "agsh denied connect to {host} at {address}: the name leads to a private address, and {NO_RULE}. \
                 To allow it, add addresses = [\"{ip}\"] to the rule at {}, and start a new run.",
                text::printable(&rule.written.origin)
            );
        }
        Some(decision)
    }

    /// Fails with the denial if a `net.deny` rule matches the origin's host name.
    pub fn check_host(&self, origin: &Origin) -> Result<(), Box<Decision>> {
        if let Endpoint::Name(name) = &origin.host
            && !name.is_localhost()
        {
            let hits = self.name_hits(name, &Ports::of(TCP, (origin.port, origin.port)));
            if hits.iter().any(|hit| hit.list.kind == Kind::NetDeny) {
                return Err(Box::new(self.decide_name(name, TCP, origin.port)));
            }
        }
        Ok(())
    }
}
