//! Learns the grants for IP addresses, host names and URLs.

use std::collections::{BTreeMap, BTreeSet};

use agsh_common::net::flag::UDP;
use agsh_manifest::AccessQuery;
use agsh_policy::address::parse_destination;
use agsh_policy::decision::quote;
use agsh_policy::{HostName, HttpRule, Kind, Target};

use crate::learn::draft::Draft;
use crate::learn::learner::Learner;

/// The maximum number of exact URLs that replace one HTTP rule. If the run used more, the rule's pattern is kept.
const MAX_URLS: usize = 8;

impl Learner<'_> {
    pub(super) fn add_network(&self, draft: &mut Draft) {
        let connects = self.trace.allowed.iter().filter_map(|query| match query {
            AccessQuery::Connect(target) => Some(parse_destination(target).ok()?.1.to_string()),
            _ => None,
        });
        let reached: BTreeSet<_> = connects.collect();
        for query in &self.trace.allowed {
            match query {
                AccessQuery::Connect(target) => draft.add(Kind::Connect.key(), target),
                // In a rule, a bare `0.0.0.0` or `[::]` means every address, so a prefix length narrows it.
                AccessQuery::Listen(target) => {
                    draft.add(
                        Kind::Listen.key(),
                        &target.replace("0.0.0.0:", "0.0.0.0/32:").replace("[::]:", "[::]/128:"),
                    );
                }
                // A name can be looked up only if a rule allows some port on it, so one port is granted.
                AccessQuery::Lookup(name) if !reached.contains(name) => {
                    let ports = HostName::parse(name).map(|name| self.original().ports_of(&name));
                    let (protocol, port, _) = ports.ok().and_then(|ports| ports.iter().next()).unwrap_or((0, 443, 0));
                    let scheme = if protocol == UDP { "udp://" } else { "" };
                    draft.add(Kind::Connect.key(), &format!("{scheme}{name}:{}", port.max(1)));
                }
                _ => {}
            }
        }
        let mut uses: BTreeMap<Option<usize>, BTreeMap<String, BTreeSet<&str>>> = BTreeMap::new();
        for query in self.trace.http_rules.keys() {
            if let AccessQuery::Request(method, url) = query
                && let Ok(target) = Target::parse(url)
            {
                uses.entry(self.http_rule_of(query)).or_default().entry(target.as_rule()).or_default().insert(method);
            }
        }
        for (index, mut urls) in uses {
            let rule = index.map(|index| &self.original().http[index]);
            if let Some(rule) = rule
                && (urls.len() > MAX_URLS || rule.written.url.contains('?'))
            {
                urls = [(rule.written.url.clone(), urls.into_values().flatten().collect())].into();
            }
            for (url, methods) in urls {
                draft.add_toml(Kind::Proxied.key(), http_entry(&url, &methods, rule), None);
            }
        }
    }

    /// Returns the index of the original HTTP rule that allowed `request`, or `None` if a later grant allowed it.
    pub(super) fn http_rule_of(&self, request: &AccessQuery) -> Option<usize> {
        let (AccessQuery::Request(method, _), Some(cited)) = (request, self.trace.http_rules.get(request)) else {
            return None;
        };
        let is_cited = |rule: &HttpRule| cited.ends_with(&format!("net.http \"{}\"", rule.written.url));
        self.original().http.iter().position(|rule| is_cited(rule) && rule.allows_method(method))
    }
}

fn http_entry(url: &str, methods: &BTreeSet<&str>, rule: Option<&HttpRule>) -> String {
    let list = |items: Vec<&str>| items.into_iter().map(quote).collect::<Vec<_>>().join(", ");
    let mut fields =
        vec![format!("url = {}", quote(url)), format!("methods = [{}]", list(methods.iter().copied().collect()))];
    if let Some(secret) = rule.and_then(HttpRule::secret) {
        fields.push(format!("secret = {}", quote(secret)));
    }
    if let Some(rule) = rule
        && !rule.written.addresses.is_empty()
    {
        let addresses = rule.written.addresses.iter().map(String::as_str).collect();
        fields.push(format!("addresses = [{}]", list(addresses)));
    }
    format!("{{ {} }}", fields.join(", "))
}
