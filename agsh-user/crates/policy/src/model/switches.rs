//! The one-way switches of `[[after]]`, and what throws them.

use agsh_common::net::NetRequest;
use agsh_common::net::flag::TCP;
use agsh_patterns::address::LOOPBACKS;
use agsh_patterns::command::Word;
use agsh_patterns::pattern::Subject;
use agsh_patterns::target::{Endpoint, Origin, Target};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::model::http::HttpRule;
use crate::model::loss::Loss;
use crate::model::programs::drop_defaults;
use crate::model::rules::{Author, Kind, List, entries};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Switch {
    /// Where the switch was written, as `FILE:LINE`.
    pub origin: String,
    pub read: List,
    pub connect: List,
    pub http: Vec<HttpRule>,
    pub verbs: Vec<Word>,
    pub reason: Option<String>,
    pub loss: Loss,
}

impl Switch {
    pub fn is_thrown_by_reading(&self, subject: &Subject) -> bool {
        self.read.patterns().any(|pattern| pattern.compare(subject).covered) && !self.read.carves_out(subject)
    }

    /// Returns the destinations to which a direct connection throws the switch. The paths of the requests on such a
    /// connection cannot be seen, so the hosts of `http` are among them.
    pub fn destinations(&self) -> [List; 2] {
        let hosts = self.http.iter().filter_map(HttpRule::direct_connection_deny).collect();
        [self.connect.clone(), List::new(Kind::Connect, Author::Switch, hosts)]
    }

    pub fn is_thrown_by_request(&self, method: &str, target: &Target) -> bool {
        let matches = |rule: &HttpRule| {
            rule.is_for(&target.origin, &|_| Vec::new()) && rule.allows_method(method) && rule.may_cover_path(target)
        };
        self.http.iter().any(matches) || self.connect.has_origin(&target.origin)
    }

    pub fn is_thrown_by_connecting(&self, origin: &Origin) -> bool {
        self.destinations().iter().any(|list| list.has_origin(origin))
    }

    pub fn is_thrown_by_calling(&self, verb: &str) -> bool {
        self.verbs.iter().any(|pattern| pattern.matches(verb))
    }

    /// Whether the switch can be thrown without the broker's knowing.
    pub fn is_thrown_in_the_sandbox(&self) -> bool {
        !self.read.rules.is_empty() || !self.connect.rules.is_empty() || !self.http.is_empty()
    }

    /// Returns a table of `[[after]]` that has this meaning.
    pub fn written(&self) -> Value {
        let carved = self.read.carved().map(|pattern| format!("!{pattern}"));
        let request = |rule: &HttpRule| json!({ "url": rule.written.url, "methods": rule.written.methods });
        let mut table = json!({
            "read": entries(&self.read).chain(carved).collect::<Vec<_>>(),
            "connect": entries(&self.connect).collect::<Vec<_>>(),
            "http": self.http.iter().map(request).collect::<Vec<_>>(),
            "verb": self.verbs,
            "drop": self.loss.written(),
        });
        drop_defaults(&mut table);
        table
    }
}

impl List {
    /// Whether the list's names or addresses cover a TCP connection to `origin`.
    pub(crate) fn has_origin(&self, Origin { host, port, .. }: &Origin) -> bool {
        let has = |address: std::net::IpAddr| {
            self.blocks().any(|block| block.contains(&NetRequest::connect(TCP, address.into(), *port)))
        };
        match host {
            Endpoint::Address(address) => has(*address),
            Endpoint::Name(name) if name.is_localhost() => LOOPBACKS.into_iter().any(has),
            Endpoint::Name(name) => self.ports_of(name).contains(TCP, *port),
        }
    }
}
