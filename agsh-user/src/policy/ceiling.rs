//! The most that a manifest may declare.

use std::collections::{HashSet, VecDeque};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt as _;
use std::path::Path;

use agsh_common::net::NetRequest;
use agsh_common::net::flag::{CONNECT, LISTEN};
use agsh_common::rights::Rights;
use serde::{Deserialize, Serialize};

use super::address::{self, Block};
use super::automaton::{Dfa, Nfa, StateId};
use super::decision::kind_granting;
use super::effect::{CHANGE, Effect};
use super::error::Error;
use super::judge::hits;
use super::pattern::Subject;
use super::rules::{Kind, List};
use super::sealed::Sealed;
use crate::text;

/// The ceiling's lists, for one workspace and user.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ceiling {
    file: String,
    /// The keys that the operator gave. The others are unbounded.
    bounded: Vec<Kind>,
    lists: Vec<List>,
}

impl Ceiling {
    pub fn new(file: String, bounded: Vec<Kind>, lists: Vec<List>) -> Self {
        Self { file, bounded, lists }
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

    /// Refuses `sealed` if, after its denies, it allows anything that the ceiling does not.
    pub fn check(&self, sealed: &Sealed) -> Result<(), Error> {
        self.check_addresses(sealed)?;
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

    fn check_addresses(&self, sealed: &Sealed) -> Result<(), Error> {
        let mut holes = self.blocks();
        holes.extend(sealed.lists.iter().filter(|list| list.kind.restricts()).flat_map(List::blocks));
        for list in sealed.lists.iter().filter(|list| list.kind.grants()) {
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
