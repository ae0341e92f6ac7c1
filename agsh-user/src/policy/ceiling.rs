//! The most that a manifest may declare.

use std::collections::{HashSet, VecDeque};
use std::ffi::OsStr;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt as _;
use std::path::Path;

use agsh_common::net::NetRequest;
use agsh_common::net::flag::{CONNECT, LISTEN, TCP};
use agsh_common::rights::Rights;
use serde::{Deserialize, Serialize};

use super::address::{self, Block};
use super::automaton::{Dfa, Nfa, StateId};
use super::decision::kind_granting;
use super::effect::{CHANGE, Effect};
use super::error::Error;
use super::http::{HttpRule, Site};
use super::judge::hits;
use super::names::HostName;
use super::network::open_ports;
use super::pattern::Subject;
use super::ports::{EVERY_PORT, Ports};
use super::rules::{Author, Kind, List};
use super::sealed::Sealed;
use super::target::{Endpoint, Origin, Target};
use super::witnesses::{excess_method, excess_name};
use crate::text;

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

    pub fn allows_address(&self, request: &NetRequest) -> bool {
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

    pub fn allows_request(&self, method: &str, target: &Target, bound: &impl Fn(&str) -> Vec<Origin>) -> bool {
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
    fn check_http(&self, sealed: &Sealed) -> Result<(), Error> {
        for rule in &sealed.http {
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
    pub fn check(&self, sealed: &Sealed) -> Result<(), Error> {
        self.check_network(&sealed.lists)?;
        self.check_http(sealed)?;
        let mut dfa = Dfa::new(Nfa::new(sealed, &self.lists)?, b".")?;
        if let Some((path, excess)) = self.find_excess(&mut dfa, false)? {
            let path = Path::new(OsStr::from_bytes(if path.is_empty() { b"/" } else { &path }));
            return Err(self.refuse_path(sealed, &Subject::path(path), &text::from_os(path), excess));
        }
        if let Some((name, excess)) = self.find_excess(&mut dfa, true)? {
            let target = format!("@{}", text::from_bytes(&name));
            return Err(self.refuse_path(sealed, &Subject::Abstract(&name), &target, excess));
        }
        Ok(())
    }

    fn check_network(&self, lists: &[List]) -> Result<(), Error> {
        if let Some((rule, example)) = excess_name(lists, &self.lists, |name| self.ports_of(name))? {
            return Err(self.refuse(rule, example, Kind::Connect));
        }
        let mut holes = self.blocks();
        holes.extend(lists.iter().filter(|list| list.kind.restricts()).flat_map(List::blocks));
        for list in lists.iter().filter(|list| list.kind.grants()) {
            for rule in &list.rules {
                let excess = address::subtract(rule.blocks.clone(), &holes)
                    .ok_or(Error::TooComplex { what: "address ranges", limit: address::MAX_PIECES })?;
                if let Some(block) = excess.first() {
                    return Err(self.refuse(rule.cite(list.kind), block.example(), list.kind));
                }
            }
        }
        Ok(())
    }

    /// The shortest path, or abstract name, with rights above the ceiling, and those rights.
    fn find_excess(&self, dfa: &mut Dfa, sockets: bool) -> Result<Option<(Vec<u8>, Rights)>, Error> {
        let bounded = self.bounded_rights();
        let samples = dfa.samples();
        let start: (StateId, _) = if sockets { (dfa.socket_root, Name::Socket) } else { (dfa.path_root, Name::Root) };
        let mut seen = HashSet::from([start]);
        // Each step taken, as the index of the one before it and its byte.
        let mut trail: Vec<(Option<usize>, u8)> = Vec::new();
        let mut queue = VecDeque::from([(start, None)]);
        while let Some(((state, name), last)) = queue.pop_front() {
            let effect = dfa.effect(state);
            let excess = effect.declared().without(effect.tolerated) & bounded;
            if excess != Rights::NONE && !matches!(name, Name::Dots(_)) {
                let steps = std::iter::successors(last, |&index: &usize| trail[index].0);
                let mut path: Vec<u8> = steps.map(|index| trail[index].1).collect();
                path.reverse();
                return Ok(Some((path, excess)));
            }
            for &byte in &samples {
                let Some(name) = name.then(byte) else { continue };
                let next = dfa.step(state, byte)?;
                let next = dfa.narrow(next, dfa.may_grant(next) & bounded)?;
                if seen.insert((next, name)) {
                    trail.push((last, byte));
                    queue.push_back(((next, name), Some(trail.len() - 1)));
                }
            }
        }
        Ok(None)
    }

    fn refuse_path(&self, sealed: &Sealed, subject: &Subject, target: &str, excess: Rights) -> Error {
        let (kind, operation, right) = kind_granting(excess);
        let hit = hits(sealed, subject).into_iter().find(|hit| hit.effect.granted.intersects(excess & right));
        let rule = hit.map_or_else(|| "the manifest".into(), |hit| hit.rule.cite(hit.list.kind));
        self.refuse(rule, format!("{operation} of {target}"), kind)
    }

    fn refuse(&self, rule: String, example: String, kind: Kind) -> Error {
        Error::AboveCeiling { rule, example, ceiling: format!("ceiling.{} in {}", kind.key(), self.file) }
    }
}

/// The last name of a path being spelled out, so that only paths that can exist are tried.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Name {
    Root,
    /// Nothing so far but this many dots, at most two.
    Dots(u8),
    Proper,
    Socket,
}

impl Name {
    fn then(self, byte: u8) -> Option<Self> {
        match (self, byte) {
            (Self::Socket, _) => Some(Self::Socket),
            (Self::Root | Self::Proper, b'/') => Some(Self::Dots(0)),
            (Self::Root, _) | (_, b'/' | 0) => None,
            (Self::Dots(dots @ 0..2), b'.') => Some(Self::Dots(dots + 1)),
            _ => Some(Self::Proper),
        }
    }
}
