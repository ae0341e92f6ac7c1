//! Determinizes the NFA lazily, by the subset construction.
//!
//! A state drops every NFA node that can no longer change a right. Otherwise each `**` rule would still be tracked in
//! trees where its outcome is already decided, and the states would multiply.

use std::collections::BTreeSet;
use std::rc::Rc;

use agsh_common::rights::Rights;

use crate::compile::automaton::fast_map::FastMap;
use crate::compile::automaton::nfa::{Clause, Label, Marks, Nfa, NodeId, PATH_ROOT, SOCKET_ROOT};
use crate::compile::automaton::state_id::{StateId, next_id};
use crate::error::Error;
use crate::model::effect::Effect;

/// The most NFA edges that one construction may follow. A single state can be very large, so a limit on states is not
/// enough.
const MAX_WORK: usize = 1 << 25;

#[derive(Debug)]
struct State {
    nodes: Rc<[NodeId]>,
    /// The effect that holds for this path and for every path that extends it.
    settled: Effect,
    effect: Effect,
    may_grant: Rights,
    /// The offset of this state's transitions in `Dfa::rows`, once they are computed.
    row: Option<usize>,
    /// Caches the last argument and result of [`Dfa::narrow`] for this state.
    narrowed: Option<(Rights, StateId)>,
}

/// A deterministic automaton over absolute paths, with `""` as the root, and over abstract names.
#[derive(Debug)]
pub(crate) struct Dfa {
    nfa: Nfa,
    pub(crate) classes: [u8; 256],
    /// A representative byte of each byte class.
    pub(crate) members: Vec<u8>,
    states: Vec<State>,
    ids: FastMap<Effect, FastMap<Rc<[NodeId]>, StateId>>,
    rows: Vec<StateId>,
    work: usize,
    pub path_root: StateId,
    pub socket_root: StateId,
}

impl Dfa {
    /// The state from which no path is granted or denied anything.
    pub(crate) const DEAD: StateId = 0;

    /// Creates the DFA with only its root states. Each byte of `distinct` gets a byte class of its own.
    pub(crate) fn new(nfa: Nfa, distinct: &[u8]) -> Result<Self, Error> {
        let (classes, members) = byte_classes(&nfa, distinct);
        let mut dfa = Self {
            nfa,
            classes,
            members,
            states: Vec::new(),
            ids: FastMap::default(),
            rows: Vec::new(),
            work: 0,
            path_root: Self::DEAD,
            socket_root: Self::DEAD,
        };
        dfa.intern(&mut Vec::new(), Effect::default(), Rights::ALL)?;
        dfa.path_root = dfa.enter(&mut vec![PATH_ROOT], Effect::default())?;
        dfa.socket_root = dfa.enter(&mut vec![SOCKET_ROOT], Effect::default())?;
        Ok(dfa)
    }

    /// Returns one byte of each class, with the most readable first, for use in example paths.
    pub(crate) fn samples(&self) -> Vec<u8> {
        let mut samples = self.members.clone();
        samples.sort_by_key(|&byte| legibility(byte));
        samples
    }

    pub(crate) fn class_of(&self, byte: u8) -> u8 {
        self.classes[usize::from(byte)]
    }

    pub(crate) fn effect(&self, state: StateId) -> Effect {
        self.states[state as usize].effect
    }

    /// Returns every right that this path or a longer one could have.
    pub(crate) fn may_grant(&self, state: StateId) -> Rights {
        self.states[state as usize].may_grant
    }

    pub(crate) fn step(&mut self, state: StateId, byte: u8) -> Result<StateId, Error> {
        let class = usize::from(self.classes[usize::from(byte)]);
        Ok(self.row(state)?[class])
    }

    /// Returns the next state for each byte class, and computes the row on first use.
    pub(crate) fn row(&mut self, state: StateId) -> Result<&[StateId], Error> {
        let row = match self.states[state as usize].row {
            Some(row) => row,
            None => self.make_row(state)?,
        };
        Ok(&self.rows[row..][..self.members.len()])
    }

    /// Returns a state with fewer nodes that agrees with `state` on the `wanted` rights, and grants no right that
    /// `state` lacks.
    pub(crate) fn narrow(&mut self, state: StateId, wanted: Rights) -> Result<StateId, Error> {
        let known = &self.states[state as usize];
        match known.narrowed {
            _ if wanted == Rights::NONE => Ok(Self::DEAD),
            Some((rights, narrowed)) if rights == wanted => Ok(narrowed),
            _ => {
                let narrowed = self.intern(&mut known.nodes.to_vec(), known.settled, wanted)?;
                self.states[state as usize].narrowed = Some((wanted, narrowed));
                Ok(narrowed)
            }
        }
    }

    fn make_row(&mut self, state: StateId) -> Result<usize, Error> {
        let State { nodes, settled, .. } = &self.states[state as usize];
        let settled = *settled;
        let edges: Vec<(Label, NodeId)> =
            nodes.iter().flat_map(|&node| &self.nfa.nodes[node as usize].edges).copied().collect();
        // No edge singles out most classes. All of those lead to the same state, which is computed only once.
        let mut named = [false; 256];
        named[usize::from(b'/')] = true;
        for (label, _) in &edges {
            match *label {
                Label::Any | Label::NotSlash => {}
                Label::Byte(byte) => named[usize::from(byte)] = true,
                _ => {
                    for &byte in &self.members {
                        named[usize::from(byte)] |= label.accepts(byte);
                    }
                }
            }
        }
        let row = self.rows.len();
        let mut usual = None;
        let mut targets = Vec::new();
        for class in 0..self.members.len() {
            let byte = self.members[class];
            let is_named = named[usize::from(byte)];
            let next = if !is_named && let Some(next) = usual {
                next
            } else {
                self.work += edges.len();
                targets.clear();
                targets.extend(edges.iter().filter(|(label, _)| label.accepts(byte)).map(|(_, target)| target));
                self.enter(&mut targets, settled)?
            };
            if !is_named {
                usual = Some(next);
            }
            self.rows.push(next);
        }
        self.states[state as usize].row = Some(row);
        Ok(row)
    }

    /// Returns the state for the epsilon closure of `nodes`.
    fn enter(&mut self, nodes: &mut Vec<NodeId>, settled: Effect) -> Result<StateId, Error> {
        let mut done = 0;
        while let Some(&node) = nodes.get(done) {
            nodes.extend_from_slice(&self.nfa.nodes[node as usize].epsilon);
            done += 1;
        }
        // Sorting and hashing a node costs several times what following an edge does.
        self.work += 4 * nodes.len();
        if self.work > MAX_WORK {
            return Err(Error::TooComplex { what: "steps to compile", limit: MAX_WORK });
        }
        nodes.sort_unstable();
        nodes.dedup();
        self.intern(nodes, settled, Rights::ALL)
    }

    /// Drops the `nodes` that cannot affect the `wanted` rights, and returns the existing or new state for the rest.
    fn intern(&mut self, nodes: &mut Vec<NodeId>, mut settled: Effect, wanted: Rights) -> Result<StateId, Error> {
        let nfa = &self.nfa;
        let mut certain = 0;
        let mut possible = 0;
        for node in nodes.iter().map(|&node| &nfa.nodes[node as usize]) {
            possible |= node.reachable_marks;
            if node.is_tail {
                certain |= node.marks;
            }
        }
        for (_, clause) in clauses(nfa, certain).filter(|(_, clause)| clause.is_settled(certain, possible)) {
            settled |= clause.effect;
        }
        settled.granted = settled.declared();
        let mut live = 0;
        let mut may_grant = settled.granted;
        for (mark, clause) in clauses(nfa, possible).filter(|(_, clause)| adds_to(clause.effect, settled, wanted)) {
            live |= clause.depends_on();
            if clause.applies(possible, certain) {
                live |= mark;
                may_grant |= clause.effect.granted;
            }
        }
        // If every longer path has a mark, its tail node is enough, and other nodes that lead to that mark can go.
        nodes.retain(|&node| {
            let node = &nfa.nodes[node as usize];
            let needed = if node.is_tail { live } else { live & !certain };
            node.reachable_marks & needed != 0
        });

        let ids = self.ids.entry(settled).or_default();
        if let Some(&id) = ids.get(nodes.as_slice()) {
            return Ok(id);
        }
        let id = next_id(self.states.len())?;
        let marks = nodes.iter().fold(0, |marks, &node| marks | nfa.nodes[node as usize].marks);
        let applying = clauses(nfa, marks).filter(|(_, clause)| clause.applies(marks, marks));
        let nodes: Rc<[NodeId]> = nodes.as_slice().into();
        ids.insert(nodes.clone(), id);
        self.states.push(State {
            nodes,
            settled,
            effect: applying.fold(settled, |sum, (_, clause)| sum | clause.effect),
            may_grant: may_grant.without(settled.denied),
            row: None,
            narrowed: None,
        });
        Ok(id)
    }
}

fn clauses(nfa: &Nfa, mut marks: Marks) -> impl Iterator<Item = (Marks, &Clause)> {
    std::iter::from_fn(move || {
        let index = marks.trailing_zeros();
        let clause = nfa.clauses.get(index as usize)?;
        marks &= marks - 1;
        Some((1 << index, clause))
    })
}

/// Whether `effect` could still change a right. A grant counts even if it is not `wanted`, because its mark may remain
/// on a node that is kept for another rule, and then its carve-outs must remain too.
fn adds_to(effect: Effect, settled: Effect, wanted: Rights) -> bool {
    let open = wanted.without(settled.denied);
    effect.granted.without(settled.granted | settled.denied) != Rights::NONE
        || open.intersects(effect.denied | effect.allowed_by_ceiling.without(settled.allowed_by_ceiling))
        || (open.contains(Rights::WRITE) && !settled.conditions.contains(effect.conditions))
}

fn legibility(byte: u8) -> u8 {
    match byte {
        b'x' => 0,
        b'a'..=b'z' => 1,
        b'0'..=b'9' | b'A'..=b'Z' => 2,
        b'!'..=b'~' => 3,
        1.. => 4,
        0 => 5,
    }
}

/// Groups the bytes that no edge distinguishes into classes. Returns each byte's class, and one member of each class.
fn byte_classes(nfa: &Nfa, distinct: &[u8]) -> ([u8; 256], Vec<u8>) {
    let mut alone = [false; 256];
    let mut sets = BTreeSet::new();
    for &byte in distinct.iter().chain(b"/") {
        alone[usize::from(byte)] = true;
    }
    for &(label, _) in nfa.nodes.iter().flat_map(|node| &node.edges) {
        match label {
            Label::Byte(byte) => alone[usize::from(byte)] = true,
            _ => {
                sets.insert(label);
            }
        }
    }
    let mut classes = [0; 256];
    let mut members = Vec::<u8>::new();
    let mut known = FastMap::default();
    for byte in 0..=u8::MAX {
        let accepted_by: Vec<bool> = sets.iter().map(|label| label.accepts(byte)).collect();
        let fresh = u8::try_from(members.len()).unwrap_or(u8::MAX);
        let class = if alone[usize::from(byte)] { fresh } else { *known.entry(accepted_by).or_insert(fresh) };
        classes[usize::from(byte)] = class;
        match members.get_mut(usize::from(class)) {
            None => members.push(byte),
            Some(member) if legibility(byte) < legibility(*member) => *member = byte,
            Some(_) => {}
        }
    }
    (classes, members)
}
