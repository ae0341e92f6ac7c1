//! The most that a manifest may declare.

use std::net::IpAddr;

use agsh_common::net::NetRequest;
use agsh_common::net::flag::{CONNECT, LISTEN, TCP};
use agsh_common::rights::Rights;
use serde::{Deserialize, Serialize};

use crate::address::{self, Block};
use crate::automaton::StateId;
use crate::automaton::dfa::Dfa;
use crate::automaton::nfa::Nfa;
use crate::effect::{CHANGE, Effect};
use crate::error::Error;
use crate::http::{HttpRule, Site};
use crate::names::HostName;
use crate::network::open_ports;
use crate::pattern::{Pattern, Subject};
use crate::ports::{EVERY_PORT, Ports};
use crate::rules::{Author, Kind, List};
use crate::sealed::SealedManifest;
use crate::search::{self, Counterexample, Walk};
use crate::subset::excess_address;
use crate::subset_network::{excess_method, excess_name};
use crate::target::{Endpoint, Origin, Target};

/// The ceiling's lists, for one workspace and user.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ceiling {
    file: String,
    /// The keys that the operator gave. The others are unbounded.
    bounded: Vec<Kind>,
    lists: Vec<List>,
    /// Without these, a request is bounded as a connection to its host is.
    http: Option<Vec<HttpRule>>,
}

impl Ceiling {
    pub fn new(file: String, bounded: Vec<Kind>, lists: Vec<List>, http: Option<Vec<HttpRule>>) -> Self {
        Self { file, bounded, lists, http }
    }

    fn bounded_rights(&self) -> Rights {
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

    fn blocks(&self) -> Vec<Block> {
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

    fn unguardable(&self) -> impl Iterator<Item = &Pattern> {
        self.lists.iter().filter(|list| list.kind == Kind::Unguard).flat_map(List::patterns)
    }

    /// A pattern with a wildcard must be one of the ceiling's own, or start beneath one.
    fn check_unguard(&self, sealed: &SealedManifest) -> Result<(), Error> {
        let is_allowed = |pattern: &Pattern| {
            !self.bounded.contains(&Kind::Unguard)
                || self.unguardable().any(|own| own == pattern)
                || pattern.split().is_some_and(|(start, _)| self.allows_unguard(&Subject::path(&start)))
        };
        for rule in sealed.lists.iter().filter(|list| list.kind == Kind::Unguard).flat_map(|list| &list.rules) {
            if let Some(pattern) = rule.patterns.iter().find(|pattern| !is_allowed(pattern)) {
                let example = format!("what the guards keep from a run at {pattern}");
                return Err(self.refuse(rule.cite(Kind::Unguard), example, Kind::Unguard));
            }
        }
        Ok(())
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

    /// Where a rule for a secret's origins leads is not known yet, so each of its requests is checked instead.
    fn check_http(&self, sealed: &SealedManifest) -> Result<(), Error> {
        for rule in sealed.requests() {
            let Some(outer) = &self.http else {
                let mut reach = rule.closing_the_direct_way().unwrap_or_default();
                let range = reach.names.first().map_or(EVERY_PORT, |names| names.range);
                reach.blocks.extend(rule.networks.iter().map(|network| network.on(range)));
                self.check_network(&[List::new(Kind::Connect, Author::Manifest, vec![reach])]).map_err(|error| {
                    match error {
                        Error::AboveCeiling { example, ceiling, .. } => {
                            Error::AboveCeiling { rule: rule.cite(), example, ceiling }
                        }
                        other => other,
                    }
                })?;
                continue;
            };
            let tolerated = |network: &Block| {
                outer
                    .iter()
                    .any(|outer| address::subtract(vec![*network], &outer.networks).is_some_and(|rest| rest.is_empty()))
            };
            let excess = match rule.site {
                Site::OfSecret => (!rule.networks.iter().all(tolerated)).then_some("requests to"),
                _ => excess_method(rule, outer, |_| true),
            };
            if let Some(method) = excess {
                return Err(self.refuse(rule.cite(), format!("{method} {}", rule.written.url), Kind::Proxied));
            }
        }
        Ok(())
    }

    /// Refuses `sealed` if, after its denies, it allows anything that the ceiling does not.
    pub fn check(&self, sealed: &SealedManifest) -> Result<(), Error> {
        self.check_network(&sealed.lists)?;
        self.check_http(sealed)?;
        self.check_unguard(sealed)?;
        let mut walk = Tolerance {
            dfa: Dfa::new(Nfa::new(&sealed.without_guards_on_changes(), &self.lists)?, b".")?,
            bounded: self.bounded_rights(),
        };
        search::find(&mut walk, sealed)?
            .map_or(Ok(()), |Counterexample { rule, example, kind }| Err(self.refuse(rule, example, kind)))
    }

    fn check_network(&self, lists: &[List]) -> Result<(), Error> {
        if let Some((rule, example)) = excess_name(lists, &self.lists, |name| self.ports_of(name))? {
            return Err(self.refuse(rule, example, Kind::Connect));
        }
        excess_address(lists, self.blocks())?
            .map_or(Ok(()), |Counterexample { rule, example, kind }| Err(self.refuse(rule, example, kind)))
    }

    fn refuse(&self, rule: String, example: String, kind: Kind) -> Error {
        Error::AboveCeiling { rule, example, ceiling: format!("ceiling.{} in {}", kind.key(), self.file) }
    }
}

/// One automaton, which holds both the manifest and what the ceiling tolerates.
struct Tolerance {
    dfa: Dfa,
    bounded: Rights,
}

impl Walk for Tolerance {
    type State = StateId;

    fn roots(&self) -> [StateId; 2] {
        [self.dfa.path_root, self.dfa.socket_root]
    }

    fn samples(&self) -> Vec<u8> {
        self.dfa.samples()
    }

    fn step(&mut self, state: StateId, byte: u8) -> Result<StateId, Error> {
        let next = self.dfa.step(state, byte)?;
        self.dfa.narrow(next, self.dfa.may_grant(next) & self.bounded)
    }

    fn find_counterexample(&self, state: StateId) -> Rights {
        let effect = self.dfa.effect(state);
        effect.declared().without(effect.tolerated) & self.bounded
    }
}
