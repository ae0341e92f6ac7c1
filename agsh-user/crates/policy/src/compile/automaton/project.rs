//! Converts the automaton over a run's paths into one over paths within file systems, which is all that the BPF hooks
//! see.
//!
//! A file can be visible through several mounts, so the DFA is simulated once for each mount. Each simulation is a
//! thread. It starts at the mount's root, in the DFA state of the mount point, and ends where another mount covers it.

use std::collections::BTreeMap;
use std::rc::Rc;

use agsh_common::rights::Rights;
use agsh_common::table::ABSTRACT_SOCKETS;

use crate::compile::automaton::dense::Automaton;
use crate::compile::automaton::dfa::Dfa;
use crate::compile::automaton::fast_map::FastMap;
use crate::compile::automaton::nfa::Nfa;
use crate::compile::automaton::state_id::{StateId, next_id};
use crate::compile::mounts::Mounts;
use crate::error::Error;
use crate::model::effect::Effect;

/// The most thread steps in one projection. A file system with many mounts has many threads in each state.
const MAX_WORK: usize = 1 << 25;

/// A mount's index and its DFA state. The index is set to zero once the path has left the trie, so that equal threads
/// merge.
type Thread = (usize, StateId);

/// A node of a device's trie, which holds the paths at which threads start and end.
#[derive(Default)]
struct TrieNode {
    children: Vec<(u8, usize)>,
    starts: Vec<Thread>,
    ends: Vec<usize>,
    /// The rights that the threads which start at or beneath this node could grant.
    grants_ahead: Rights,
}

/// The node that stands for every path that is not in its device's trie.
const OFF_TRIE: usize = 0;

struct Projection {
    dfa: Dfa,
    trie: Vec<TrieNode>,
    states: Vec<(usize, Rc<[Thread]>)>,
    /// Interns the states at [`OFF_TRIE`]. Any other trie node is reached by only one path, so its state needs no
    /// lookup.
    ids: FastMap<Rc<[Thread]>, StateId>,
    /// The projected state for each DFA state as the only thread at [`OFF_TRIE`].
    single_thread_ids: Vec<Option<StateId>>,
}

pub(crate) fn project(nfa: Nfa, mounts: &Mounts) -> Result<Automaton, Error> {
    let paths = mounts.visible.iter().flat_map(|mount| mount.covered.iter().chain([&mount.root]));
    let dfa = Dfa::new(nfa, &paths.flatten().copied().collect::<Vec<u8>>())?;
    let mut projection = Projection {
        dfa,
        trie: vec![TrieNode::default()],
        states: Vec::new(),
        ids: FastMap::default(),
        single_thread_ids: Vec::new(),
    };
    let mut starts = Vec::new();
    for (device, root) in projection.build_tries(mounts)? {
        starts.push((device, projection.intern(root, &mut Vec::new())?));
    }
    starts.push((ABSTRACT_SOCKETS, projection.intern_single_thread(projection.dfa.socket_root)?));
    projection.explore(starts)
}

impl Projection {
    /// Builds a trie for each device, and returns their roots.
    fn build_tries(&mut self, mounts: &Mounts) -> Result<BTreeMap<u32, usize>, Error> {
        let mut roots = BTreeMap::new();
        let mut threads = Vec::new();
        for (number, mount) in mounts.visible.iter().enumerate() {
            let state = mount.point.iter().try_fold(self.dfa.path_root, |state, &byte| self.dfa.step(state, byte))?;
            let root = *roots.entry(mount.device).or_insert_with(|| self.new_node());
            self.trie[root].grants_ahead |= self.dfa.may_grant(state);
            threads.push((mount, root, (number, state)));
        }
        for (mount, root, thread) in threads {
            // Skip the devices on which nothing is granted. A host can have thousands of such mounts.
            if self.trie[root].grants_ahead == Rights::NONE {
                continue;
            }
            let start = self.insert_path(root, &mount.root, self.dfa.may_grant(thread.1));
            self.trie[start].starts.push(thread);
            for covered in &mount.covered {
                let end = self.insert_path(root, covered, Rights::NONE);
                self.trie[end].ends.push(thread.0);
            }
        }
        Ok(roots)
    }

    fn new_node(&mut self) -> usize {
        self.trie.push(TrieNode::default());
        self.trie.len() - 1
    }

    fn insert_path(&mut self, root: usize, path: &[u8], grants: Rights) -> usize {
        path.iter().fold(root, |parent, &byte| {
            let mut child = self.child(parent, byte);
            if child == OFF_TRIE {
                child = self.new_node();
                self.trie[parent].children.push((byte, child));
            }
            self.trie[child].grants_ahead |= grants;
            child
        })
    }

    fn child(&self, node: usize, byte: u8) -> usize {
        self.trie[node].children.iter().find(|(own, _)| *own == byte).map_or(OFF_TRIE, |(_, child)| *child)
    }

    fn intern(&mut self, mut node: usize, threads: &mut Vec<Thread>) -> Result<StateId, Error> {
        let wanted = threads.iter().fold(self.trie[node].grants_ahead, |all, t| all | self.dfa.may_grant(t.1));
        if wanted == Rights::NONE {
            node = OFF_TRIE;
        }
        for thread in threads.iter_mut() {
            if node == OFF_TRIE {
                thread.0 = 0;
            }
            thread.1 = self.dfa.narrow(thread.1, wanted)?;
        }
        threads.retain(|thread| thread.1 != Dfa::DEAD);
        if node == OFF_TRIE {
            threads.sort_unstable();
            threads.dedup();
            if let Some(&id) = self.ids.get(threads.as_slice()) {
                return Ok(id);
            }
        }
        let id = next_id(self.states.len())?;
        let threads: Rc<[Thread]> = threads.as_slice().into();
        if node == OFF_TRIE {
            self.ids.insert(threads.clone(), id);
        }
        self.states.push((node, threads));
        Ok(id)
    }

    /// Interns a state with one thread at [`OFF_TRIE`]. Nearly all states are like that, so they are found without
    /// hashing.
    fn intern_single_thread(&mut self, state: StateId) -> Result<StateId, Error> {
        let index = state as usize;
        if let Some(&Some(id)) = self.single_thread_ids.get(index) {
            return Ok(id);
        }
        let id = self.intern(OFF_TRIE, &mut vec![(0, state)])?;
        self.single_thread_ids.resize(self.single_thread_ids.len().max(index + 1), None);
        self.single_thread_ids[index] = Some(id);
        Ok(id)
    }

    fn explore(mut self, starts: Vec<(u32, StateId)>) -> Result<Automaton, Error> {
        let members = self.dfa.members.clone();
        let mut next = Vec::new();
        let mut rights = Vec::new();
        let mut at_name_end = Vec::new();
        let mut moved = Vec::new();
        let mut row = Vec::new();
        let mut work = 0;
        while let Some((node, threads)) = self.states.get(rights.len()).cloned() {
            // Threads start and end only at a component boundary, because a mount at `/a/b` does not affect `/a/bc`.
            let TrieNode { starts, ends, .. } = &self.trie[node];
            at_name_end.clear();
            at_name_end.extend(threads.iter().filter(|thread| !ends.contains(&thread.0)).chain(starts));
            rights.push(
                at_name_end.iter().fold(Effect::default(), |sum, t: &Thread| sum | self.dfa.effect(t.1)).rights(),
            );
            work += threads.len() * members.len();
            if work > MAX_WORK {
                return Err(Error::TooComplex { what: "steps to apply it to this host's mounts", limit: MAX_WORK });
            }

            if let (OFF_TRIE, &[(_, state)]) = (node, &*threads) {
                row.clear();
                row.extend_from_slice(self.dfa.row(state)?);
                for &state in &row {
                    next.push(self.intern_single_thread(state)?);
                }
                continue;
            }
            for &byte in &members {
                moved.clear();
                for &(mount, state) in if byte == b'/' { at_name_end.as_slice() } else { &threads } {
                    moved.push((mount, self.dfa.step(state, byte)?));
                }
                next.push(self.intern(self.child(node, byte), &mut moved)?);
            }
        }
        Ok(Automaton { classes: self.dfa.classes, stride: members.len(), next, rights, starts })
    }
}
