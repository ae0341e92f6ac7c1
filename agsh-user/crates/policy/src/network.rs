//! Decides about names and HTTP requests, which the kernel never sees.

use std::net::{IpAddr, SocketAddr};

use agsh_base::text;
use agsh_common::net::NetRequest;
use agsh_common::net::flag::{TCP, UDP};
use serde_json::json;

use crate::decision::{Cause, Decision, NO_RULE, Question, quote};
use crate::effect::Effect;
use crate::evaluator::{Evaluator, Hit, firmest};
use crate::http::{HttpRule, REPOSITORY};
use crate::limits::FULL_AUTONOMY;
use crate::model::Model;
use crate::names::{HostName, NameRule};
use crate::ports::Ports;
use crate::rules::{Kind, List, Rule};
use crate::sealed::SealedManifest;
use crate::target::{Endpoint, Origin, Target};

/// A lookup does not say which port will follow. This is the likeliest.
const GUESSED_PORT: u16 = 443;

/// Whether an address is on the Internet at large. Whoever controls a name could otherwise point it into the site.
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

fn ports_in<'a>(rules: impl IntoIterator<Item = &'a Rule>, name: &HostName) -> Ports {
    rules
        .into_iter()
        .flat_map(|rule| &rule.names)
        .filter(|own| own.pattern.matches(name))
        .map(NameRule::ports)
        .collect()
}

impl List {
    fn ports_of(&self, name: &HostName) -> Ports {
        ports_in(&self.rules, name).without(&ports_in(&self.carve_outs, name))
    }
}

/// The ports of `name` that some of `lists` grant, and none denies.
pub(super) fn open_ports(lists: &[List], name: &HostName) -> Ports {
    let of = |wanted: fn(Kind) -> bool| {
        lists.iter().filter(|list| wanted(list.kind)).map(|list| list.ports_of(name)).collect::<Ports>()
    };
    of(Kind::grants).without(&of(Kind::restricts))
}

impl SealedManifest {
    /// The ports at which the run itself may reach `name`.
    pub fn ports_of(&self, name: &HostName) -> Ports {
        open_ports(&self.lists, name)
    }

    /// The origin and text of each rule that grants a name, with each protocol, first port and last port.
    pub fn granted_names(&self) -> impl Iterator<Item = (String, String, (u32, u16, u16))> {
        self.lists.iter().filter(|list| list.kind.grants()).flat_map(|list| &list.rules).flat_map(|rule| {
            let spans: Vec<_> = rule.names.iter().flat_map(|name| name.ports().iter().collect::<Vec<_>>()).collect();
            spans.into_iter().map(|span| (rule.origin.clone(), rule.display(Kind::Connect), span))
        })
    }

    /// The rules under which the broker sends requests for it: its own, and its model's.
    pub(super) fn requests(&self) -> impl Iterator<Item = &HttpRule> {
        self.http.iter().chain(self.model.iter().flat_map(Model::servers).map(|server| &server.rule))
    }

    /// The secrets that its rules name.
    pub fn secrets(&self) -> std::collections::BTreeSet<&str> {
        self.http.iter().filter(|rule| !rule.written.methods.is_empty()).filter_map(HttpRule::secret).collect()
    }
}

impl Evaluator {
    /// The rules that name `name`, at one of the ports that are `wanted`.
    fn name_hits(&self, name: &HostName, wanted: &Ports) -> Vec<Hit<'_>> {
        let mut hits = Vec::new();
        for list in &*self.sealed().lists {
            let carved = ports_in(&list.carve_outs, name);
            let applies = |rule: &&Rule| !ports_in([*rule], name).without(&carved).within(wanted).is_empty();
            hits.extend(list.rules.iter().filter(applies).map(|rule| Hit { list, rule, effect: Effect::default() }));
        }
        hits
    }

    fn answer_for_name(
        &self,
        name: &HostName,
        wanted: &Ports,
        (protocol, port): (u32, u16),
        target: Option<String>,
    ) -> Decision {
        let (hits, open) = (self.name_hits(name, wanted), self.sealed().ports_of(name));
        let is_open = !open.within(wanted).is_empty();
        let cause = match firmest(&hits, |hit| hit.list.kind.restricts()) {
            _ if is_open => Cause::Granted(hits.iter().copied().rfind(|hit| hit.list.kind.grants())),
            Some(deny) => Cause::Denied(deny),
            None => Cause::NoGrant,
        };
        let entry = format!("{}{name}:{port}", if protocol == UDP { "udp://" } else { "" });
        let within_ceiling =
            self.sealed().ceiling.as_ref().is_none_or(|ceiling| ceiling.ports_of(name).contains(protocol, port));
        let target = target.unwrap_or_else(|| entry.clone());
        let question = Question { within_ceiling, ..Question::new("connect", target, Kind::Connect, entry) };
        question.answer(&cause, hits.iter().any(|hit| hit.list.kind == Kind::QuietConnect))
    }

    pub fn decide_name(&self, name: &HostName, protocol: u32, port: u16) -> Decision {
        self.answer_for_name(name, &Ports::of(protocol, (port, port)), (protocol, port), None)
    }

    /// Whether the run may reach `name` at any port.
    pub fn decide_lookup(&self, name: &HostName) -> Decision {
        self.answer_for_name(name, &Ports::of(TCP | UDP, (0, u16::MAX)), (TCP, GUESSED_PORT), Some(name.to_string()))
    }

    /// Whether the run may use `address` as an answer for a name that has these `ports`. A public one needs
    /// only not to be denied. A private one needs an address rule too, or else the decision says which.
    pub fn decide_answer(&self, address: IpAddr, ports: &Ports) -> Option<Decision> {
        let rules: Vec<_> = self.sealed().net_rules().map(|(_, _, rule)| rule).collect();
        // A verdict can change only where a rule begins or ends.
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
        let first = requests.next().filter(|first| !is_open(first))?;
        (!requests.any(|request| is_open(&request))).then(|| self.decide_address(&first, |_| true))
    }

    /// Whether the broker may dial `address` for a request to `host` that `rule` allows, and if not, why.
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
            (decision.suggestion, decision.request) = (None, None);
            decision.message = format!(
                "agsh denied connect to {host} at {address}: the name leads to a private address, and {NO_RULE}. \
                 To allow it, add addresses = [\"{ip}\"] to the rule at {}, and start a new run.",
                text::printable(&rule.written.origin)
            );
        }
        Some(decision)
    }

    /// Whether a rule of `net.deny` names the host.
    pub fn check_host(&self, origin: &Origin) -> Result<(), Box<Decision>> {
        match &origin.host {
            Endpoint::Name(name) if !name.is_localhost() => {
                let hits = self.name_hits(name, &Ports::of(TCP, (origin.port, origin.port)));
                firmest(&hits, |hit| hit.list.kind == Kind::NetDeny)
                    .map_or(Ok(()), |_| Err(Box::new(self.decide_name(name, TCP, origin.port))))
            }
            _ => Ok(()),
        }
    }

    /// The rules that allow a request, or why none does. `bound` gives the origins of a secret.
    pub fn decide_http(
        &self,
        method: &str,
        target: &Target,
        bound: &impl Fn(&str) -> Vec<Origin>,
    ) -> Result<Vec<&HttpRule>, Box<Decision>> {
        let (sealed, origin) = (self.sealed(), &target.origin);
        self.check_host(origin)?;
        let at_origin: Vec<_> =
            sealed.http.iter().filter(|rule| rule.is_for(origin, bound) && !rule.written.methods.is_empty()).collect();
        let mut allowing: Vec<_> =
            at_origin.iter().copied().filter(|rule| rule.allows_method(method) && rule.allows_path(target)).collect();
        let within_ceiling =
            sealed.ceiling.as_ref().is_none_or(|ceiling| ceiling.allows_request(method, target, bound));
        let mut refusal = refuse(sealed, method, target, &at_origin, within_ceiling);
        if let Some(rule) = allowing.first().filter(|_| sealed.limits.autonomy() < FULL_AUTONOMY) {
            let why = format!("it uses a secret, which takes autonomy = {FULL_AUTONOMY}");
            refusal = Decision::of_request(
                method,
                target,
                rule.cite(),
                &format!("{why}. Raise the run's autonomy, or do without."),
            );
            allowing.retain(|rule| rule.secret().is_none());
        }
        if allowing.is_empty() || !within_ceiling { Err(Box::new(refusal)) } else { Ok(allowing) }
    }
}

impl Evaluator {
    /// Needs no service, and so takes each secret to be bound to the request's origin.
    pub fn explain_http(&self, method: &str, target: &Target) -> Decision {
        match self
            .decide_http(method, target, &|_| vec![target.origin.clone()])
            .map(|rules| rules.into_iter().max_by_key(|rule| rule.secret().is_some()))
        {
            Err(refusal) => *refusal,
            Ok(rule) => {
                let secret = rule
                    .and_then(HttpRule::secret)
                    .map(|name| format!(" That needs the secret `{name}` to be bound to {}.", target.origin));
                let mut decision =
                    Decision::of_request(method, target, rule.map(HttpRule::cite).unwrap_or_default(), "");
                decision.message = text::printable(&format!(
                    "agsh allows {}: {}.{}",
                    decision.target,
                    decision.rule,
                    secret.unwrap_or_default()
                ));
                Decision { allowed: true, ..decision }
            }
        }
    }
}

fn refuse(
    sealed: &SealedManifest,
    method: &str,
    target: &Target,
    at_origin: &[&HttpRule],
    within_ceiling: bool,
) -> Decision {
    /// Enough for a model to see what it can do instead.
    const MAX_LISTED: usize = 4;
    let (for_repositories, at_origin): (Vec<&HttpRule>, Vec<_>) =
        at_origin.iter().partition(|rule| rule.written.url.starts_with(REPOSITORY));
    let listed: Vec<_> = at_origin
        .iter()
        .take(MAX_LISTED)
        .map(|rule| {
            let reason = rule.written.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
            format!("{} {}{reason}", rule.written.methods.join(","), rule.written.url)
        })
        .collect();
    let others =
        if listed.is_empty() { String::new() } else { format!("There the run may only: {}. ", listed.join("; ")) };
    let (url, secret) = (target.as_rule(), at_origin.iter().chain(&for_repositories).find_map(|rule| rule.secret()));
    let with_secret = secret.map(|name| format!(", secret = \"{name}\"")).unwrap_or_default();
    let line = format!("net.http = [{{ url = {}, methods = [\"{method}\"]{with_secret} }}]", quote(&url));
    let can_ask = within_ceiling && (target.origin.secure || target.origin.host.is_loopback());
    let mut advice = match (can_ask, within_ceiling) {
        (true, _) => format!("To allow it, add {line} to the manifest and start a new run."),
        (false, true) => "Only loopback may be reached without TLS; use https://.".into(),
        (false, false) => "This host's ceiling lets no manifest grant it; ask the operator.".into(),
    };
    let repository = url.strip_suffix("/info/refs").filter(|repository| sealed.repository_at(repository).is_none());
    let is_another_repository = repository.is_some() && !for_repositories.is_empty();
    if let Some(repository) = repository.filter(|_| is_another_repository) {
        advice = format!(
            "This is none of the workspace's own remotes. To allow it, start the run with --repository {repository}"
        );
    }
    let mut entry = json!({ "url": url, "methods": [method] });
    if let Some(name) = secret {
        entry["secret"] = name.into();
    }
    Decision {
        suggestion: can_ask.then_some(line),
        request: can_ask.then(|| json!({ "net": { "http": [entry] } })),
        finding: (can_ask && !is_another_repository)
            .then(|| Decision::of_request(method, target, NO_RULE.into(), &others).message.trim_end().into()),
        ..Decision::of_request(method, target, NO_RULE.into(), &format!("{others}{advice}"))
    }
}

impl Decision {
    /// The refusal of an HTTP request.
    pub fn of_request(method: &str, target: &Target, rule: String, advice: &str) -> Self {
        Self {
            allowed: false,
            operation: "http",
            target: format!("{method} {target}"),
            message: text::printable(&format!("agsh denied {method} {target}: {rule}. {advice}")),
            rule,
            by_deny: false,
            reason: None,
            floor: false,
            guard: false,
            quiet: false,
            suggestion: None,
            request: None,
            finding: None,
        }
    }
}
