//! Searches automata breadth-first for the shortest path or abstract socket name that has excess rights.

use std::collections::{HashSet, VecDeque};
use std::ffi::OsStr;
use std::hash::Hash;
use std::os::unix::ffi::OsStrExt as _;
use std::path::Path;

use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_patterns::pattern::Subject;

use crate::error::Error;
use crate::evaluate::hits::hits;
use crate::model::effect::kind_granting;
use crate::model::rules::Kind;
use crate::model::sealed::SealedManifest;

/// The most states that one search may visit. The shipped roles need a few thousand.
const MAX_VISITED: usize = 1 << 18;

/// An automaton to search, which may be the product of several.
pub(crate) trait Walk {
    type State: Copy + Eq + Hash;

    /// Returns the start states for paths and for abstract socket names.
    fn roots(&self) -> [Self::State; 2];
    /// Returns one byte of each byte class.
    fn samples(&self) -> Vec<u8>;
    fn step(&mut self, state: Self::State, byte: u8) -> Result<Self::State, Error>;
    /// Returns the rights that a path which ends in `state` has but should not have.
    fn excess_rights(&self, state: Self::State) -> Rights;
}

/// An operation that a manifest allows and should not.
#[derive(Debug)]
pub struct Counterexample {
    /// The citation of the rule that grants the operation.
    pub rule: String,
    pub example: String,
    pub kind: Kind,
}

pub(crate) fn find(walk: &mut impl Walk, sealed: &SealedManifest) -> Result<Option<Counterexample>, Error> {
    let describe = |subject: &Subject, target: &str, excess: Rights| {
        let (kind, operation, right) = kind_granting(excess);
        let hit = hits(sealed, subject).into_iter().find(|hit| hit.effect.granted.intersects(excess & right));
        let rule = hit.map_or_else(|| "the manifest".into(), |hit| hit.rule.cite(hit.list.kind));
        Counterexample { rule, example: format!("{operation} of {target}"), kind }
    };
    let [paths, sockets] = walk.roots();
    if let Some((path, excess)) = shortest(walk, paths, NameState::Root)? {
        let path = Path::new(OsStr::from_bytes(if path.is_empty() { b"/" } else { &path }));
        return Ok(Some(describe(&Subject::path(path), &text::from_os(path), excess)));
    }
    let Some((name, excess)) = shortest(walk, sockets, NameState::Socket)? else { return Ok(None) };
    Ok(Some(describe(&Subject::Abstract(&name), &format!("@{}", text::from_bytes(&name)), excess)))
}

fn shortest<W: Walk>(walk: &mut W, root: W::State, name: NameState) -> Result<Option<(Vec<u8>, Rights)>, Error> {
    let samples = walk.samples();
    let start = (root, name);
    let mut seen = HashSet::from([start]);
    // Each step taken, as the index of the previous step and the byte consumed.
    let mut steps_taken: Vec<(Option<usize>, u8)> = Vec::new();
    let mut queue = VecDeque::from([(start, None)]);
    while let Some(((state, name), last)) = queue.pop_front() {
        let excess = walk.excess_rights(state);
        if excess != Rights::NONE && !matches!(name, NameState::Dots(_)) {
            let steps = std::iter::successors(last, |&index: &usize| steps_taken[index].0);
            let mut path: Vec<u8> = steps.map(|index| steps_taken[index].1).collect();
            path.reverse();
            return Ok(Some((path, excess)));
        }
        let mut previous = None;
        for &byte in &samples {
            let Some(name) = name.after(byte) else { continue };
            let next = (walk.step(state, byte)?, name);
            // Most bytes lead to the same state as the previous byte, so test that before hashing.
            if previous.replace(next) != Some(next) && seen.insert(next) {
                steps_taken.push((last, byte));
                queue.push_back((next, Some(steps_taken.len() - 1)));
            }
        }
        if seen.len() > MAX_VISITED {
            return Err(Error::TooComplex { what: "states to compare", limit: MAX_VISITED });
        }
    }
    Ok(None)
}

/// Tracks the last component of the path being built, so that the search tries only normalized paths.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum NameState {
    Root,
    /// The component so far consists of this many dots, from zero to two.
    Dots(u8),
    Proper,
    Socket,
}

impl NameState {
    fn after(self, byte: u8) -> Option<Self> {
        match (self, byte) {
            (Self::Socket, _) => Some(Self::Socket),
            (Self::Root | Self::Proper, b'/') => Some(Self::Dots(0)),
            (Self::Root, _) | (_, b'/' | 0) => None,
            (Self::Dots(dots @ 0..2), b'.') => Some(Self::Dots(dots + 1)),
            _ => Some(Self::Proper),
        }
    }
}
