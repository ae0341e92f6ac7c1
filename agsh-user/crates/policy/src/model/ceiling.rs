//! The host's ceiling, which is the most that any manifest may allow.

use std::net::IpAddr;

use agsh_common::net::NetRequest;
use agsh_common::net::flag::{CONNECT, LISTEN, TCP};
use agsh_common::rights::Rights;
use agsh_patterns::address::{self, Block};
use agsh_patterns::names::HostName;
use agsh_patterns::pattern::{Pattern, Subject};
use agsh_patterns::ports::Ports;
use agsh_patterns::target::{Endpoint, Origin, Target};
use serde::{Deserialize, Serialize};

use crate::model::effect::{CHANGE, Effect};
use crate::model::http::HttpRule;
use crate::model::rules::{Kind, List, open_ports};

/// The ceiling's rules, with their variables expanded for one workspace and user.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ceiling {
    /// The name of the `host.toml`, for error messages.
    pub(crate) file: String,
    /// The kinds of list that the operator configured. The ceiling does not limit any other kind.
    pub(crate) bounded: Vec<Kind>,
    pub(crate) lists: Vec<List>,
    /// The allowed HTTP requests. If `None`, a request is allowed when the ceiling allows a connection to its host.
    pub(crate) http: Option<Vec<HttpRule>>,
}

impl Ceiling {
    pub fn new(file: String, bounded: Vec<Kind>, lists: Vec<List>, http: Option<Vec<HttpRule>>) -> Self {
        Self { file, bounded, lists, http }
    }

    /// Returns the rights on paths that the ceiling limits.
    pub(crate) fn bounded_rights(&self) -> Rights {
        self.bounded.iter().fold(Rights::NONE, |all, kind| {
            all | match kind {
                Kind::Read => Rights::READ,
                Kind::Write => CHANGE,
                Kind::Exec => Rights::EXEC,
                Kind::Libraries => Rights::MAP,
                Kind::Unix => Rights::UNIX,
                _ => Rights::NONE,
            }
        })
    }

    /// Returns the addresses that the ceiling allows, which is all of them for an action that it does not limit.
    pub(crate) fn blocks(&self) -> Vec<Block> {
        let open = [(Kind::Connect, CONNECT), (Kind::Listen, LISTEN)].into_iter();
        let open =
            open.filter(|(kind, _)| !self.bounded.contains(kind)).flat_map(|(_, action)| Block::everything(action));
        open.chain(self.lists.iter().flat_map(List::blocks).copied()).collect()
    }

    pub fn allows_path(&self, subject: &Subject, rights: Rights) -> bool {
        let covers = |list: &&List| !list.carves_out(subject) && list.patterns().any(|p| p.compare(subject).covered);
        let allowed =
            self.lists.iter().filter(covers).fold(Rights::NONE, |all, list| all | Effect::of(list.kind).granted);
        allowed.contains(rights & self.bounded_rights())
    }

    /// Whether a manifest or an approval may lift the guards from `subject`.
    pub(crate) fn allows_unguard(&self, subject: &Subject) -> bool {
        !self.bounded.contains(&Kind::Unguard) || self.unguardable().any(|pattern| pattern.compare(subject).covered)
    }

    pub(crate) fn unguardable(&self) -> impl Iterator<Item = &Pattern> {
        self.lists.iter().filter(|list| list.kind == Kind::Unguard).flat_map(List::patterns)
    }

    pub(crate) fn allows_address(&self, request: &NetRequest) -> bool {
        self.blocks().iter().any(|block| block.contains(request))
    }

    /// Returns the ports of `name` that the ceiling allows.
    pub fn ports_of(&self, name: &HostName) -> Ports {
        self.ports_of_every_name().with(open_ports(&self.lists, name))
    }

    /// A name can resolve to any address, so these are the ports on which the ceiling covers every IPv4 and IPv6
    /// address.
    pub(crate) fn ports_of_every_name(&self) -> Ports {
        let blocks = self.blocks();
        let of_family = |v4| {
            blocks
                .iter()
                .filter_map(Block::ports_to_any_address)
                .filter(|(is_v4, _)| *is_v4 == v4)
                .map(|(_, ports)| ports)
                .collect::<Ports>()
        };
        of_family(true).within(&of_family(false))
    }

    /// Whether the ceiling allows an HTTP request. `bound` returns the origins that a secret is bound to.
    pub(crate) fn allows_request(&self, method: &str, target: &Target, bound: &impl Fn(&str) -> Vec<Origin>) -> bool {
        let Origin { host, port, .. } = &target.origin;
        let at = |address: IpAddr| self.allows_address(&NetRequest::connect(TCP, address.into(), *port));
        match (&self.http, host) {
            (Some(rules), _) => rules.iter().any(|rule| {
                rule.is_for(&target.origin, bound) && rule.allows_method(method) && rule.allows_path(target)
            }),
            (None, Endpoint::Address(address)) => at(*address),
            (None, Endpoint::Name(name)) if name.is_localhost() => address::LOOPBACKS.into_iter().all(at),
            (None, Endpoint::Name(name)) => self.ports_of(name).contains(TCP, *port),
        }
    }
}
