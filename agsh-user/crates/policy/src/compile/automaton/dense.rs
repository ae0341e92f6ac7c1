//! An automaton with all of its states and transitions computed, stored as dense arrays.

use agsh_common::rights::Rights;

use crate::compile::automaton::state_id::{StateId, next_id};
use crate::error::Error;

/// A deterministic automaton over paths within file systems.
#[derive(Clone, Debug)]
pub(crate) struct Automaton {
    pub classes: [u8; 256],
    pub stride: usize,
    /// The next state, at `state * stride + class`.
    pub next: Vec<StateId>,
    pub rights: Vec<Rights>,
    /// The start state of each device, which stands for the root of its file system.
    pub starts: Vec<(u32, StateId)>,
}

impl Automaton {
    /// Appends the states of `other`, and returns its start states under their new numbers. Afterwards two bytes share
    /// a class only if they did in both automata.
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
