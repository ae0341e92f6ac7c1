//! The stages from rules to a minimal automaton.
//!
//! 1. [`Nfa`] holds the patterns, and [`Dfa`] makes its states on demand, over paths as the run sees them.
//! 2. [`project()`] runs that once for every mount, which gives an automaton over paths within file systems.
//! 3. [`minimize()`] merges the states that no path tells apart.

pub(crate) mod dfa;
pub(crate) mod minimize;
pub(crate) mod nfa;
pub(crate) mod project;

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

use agsh_common::rights::Rights;

use crate::error::Error;

pub(crate) type StateId = u32;

/// States of a stage before minimizing. It is four times what a table holds, and reached within a second.
const MAX_DRAFT_STATES: usize = 1 << 16;

/// A complete automaton, as dense arrays.
#[derive(Debug)]
pub(crate) struct Automaton {
    pub classes: [u8; 256],
    pub stride: usize,
    /// The next state, at `state * stride + class`.
    pub next: Vec<StateId>,
    pub rights: Vec<Rights>,
    /// Each device with the state of its root.
    pub starts: Vec<(u32, StateId)>,
}

impl Automaton {
    /// Appends the states of `other`, and returns its starts under their new numbers. Bytes keep one class only if
    /// they have one in both.
    pub(crate) fn append(&mut self, other: &Self) -> Result<Vec<(u32, StateId)>, Error> {
        let offset = next_id(self.rights.len())?;
        let mut pairs: Vec<(u8, u8)> = Vec::new();
        for (own, &theirs) in self.classes.iter_mut().zip(&other.classes) {
            let pair = (*own, theirs);
            if !pairs.contains(&pair) {
                pairs.push(pair);
            }
            *own = (0..=u8::MAX).zip(&pairs).find(|(_, known)| **known == pair).map_or(0, |(class, _)| class);
        }
        let own_rows = self.next.chunks(self.stride).flat_map(|row| pairs.iter().map(|pair| row[usize::from(pair.0)]));
        let other_rows =
            other.next.chunks(other.stride).flat_map(|row| pairs.iter().map(|pair| row[usize::from(pair.1)] + offset));
        self.next = own_rows.chain(other_rows).collect();
        self.stride = pairs.len();
        self.rights.extend(&other.rights);
        Ok(other.starts.iter().map(|&(device, start)| (device, start + offset)).collect())
    }

    pub(crate) fn row(&self, state: usize) -> &[StateId] {
        &self.next[state * self.stride..][..self.stride]
    }
}

/// The id of the state that comes after `count` others.
fn next_id(count: usize) -> Result<StateId, Error> {
    let id = StateId::try_from(count).ok().filter(|_| count < MAX_DRAFT_STATES);
    id.ok_or(Error::TooComplex { what: "states", limit: MAX_DRAFT_STATES })
}

type FastMap<K, V> = HashMap<K, V, BuildHasherDefault<Mixer>>;

/// A multiplying hash, several times as quick as the default. Keys are ids that agsh hands out, and
/// the limit on states bounds what collisions could cost.
#[derive(Default)]
struct Mixer(u64);

impl Hasher for Mixer {
    fn write(&mut self, bytes: &[u8]) {
        let (words, rest) = bytes.as_chunks();
        for word in words {
            self.write_u32(u32::from_ne_bytes(*word));
        }
        for &byte in rest {
            self.write_u32(byte.into());
        }
    }

    fn write_u32(&mut self, word: u32) {
        self.0 = (self.0.rotate_left(23) ^ u64::from(word)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    fn finish(&self) -> u64 {
        self.0 ^ self.0 >> 32
    }
}
