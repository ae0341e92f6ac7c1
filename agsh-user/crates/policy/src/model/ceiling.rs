//! The most that a manifest may declare.

use std::net::IpAddr;

use agsh_common::net::NetRequest;
use agsh_common::net::flag::{CONNECT, LISTEN, TCP};
use agsh_common::rights::Rights;
use serde::{Deserialize, Serialize};

use crate::model::address::{self, Block};
use crate::model::effect::{CHANGE, Effect};
use crate::model::http::HttpRule;
use crate::model::names::HostName;
use crate::model::pattern::{Pattern, Subject};
use crate::model::ports::Ports;
use crate::model::rules::{Kind, List, open_ports};
use crate::model::target::{Endpoint, Origin, Target};

/// The ceiling's lists, for one workspace and user.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ceiling {
    pub(crate) file: String,
    /// The keys that the operator gave. The others are unbounded.
    pub(crate) bounded: Vec<Kind>,
    pub(crate) lists: Vec<List>,
    /// Without these, a request is bounded as a connection to its host is.
    pub(crate) http: Option<Vec<HttpRule>>,
}

impl Ceiling {
    pub fn new(file: String, bounded: Vec<Kind>, lists: Vec<List>, http: Option<Vec<HttpRule>>) -> Self {
        Self { file, bounded, lists, http }
    }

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

    /// A name can lead anywhere, so an address rule makes room for it only by covering every address.
    pub fn ports_of(&self, name: &HostName) -> Ports {
        let blocks = self.blocks();
        let of_family = |v4| {
            blocks
                .iter()
                .filter_map(Block::everywhere)
                .filter(|(is_v4, _)| *is_v4 == v4)
                .map(|(_, ports)| ports)
                .collect::<Ports>()
        };
        let in_both = of_family(true).within(&of_family(false));
        in_both.with(open_ports(&self.lists, name))
    }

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
