//! Minimizes an automaton with Hopcroft's algorithm. The kernel allows renaming a directory only if both names lead to
//! the same state, so minimizing is needed for correctness and not only for size.

use std::ops::Range;

use crate::compile::automaton::dense::Automaton;
use crate::compile::automaton::state_id::StateId;

/// A partition of the states. Each block is a contiguous range of `states`.
struct Partition {
    states: Vec<usize>,
    position: Vec<usize>,
    block_of: Vec<usize>,
    blocks: Vec<Range<usize>>,
    /// How many states at the front of each block are marked.
    marked: Vec<usize>,
    touched: Vec<usize>,
}

impl Partition {
    fn by_rights(automaton: &Automaton) -> Self {
        let count = automaton.rights.len();
        let mut states: Vec<usize> = (0..count).collect();
        states.sort_by_key(|&state| automaton.rights[state]);
        let mut position = vec![0; count];
        let mut block_of = vec![0; count];
        let mut blocks = Vec::new();
        let mut start = 0;
        for group in states.chunk_by(|&a, &b| automaton.rights[a] == automaton.rights[b]) {
            for (offset, &state) in group.iter().enumerate() {
                position[state] = start + offset;
                block_of[state] = blocks.len();
            }
            blocks.push(start..start + group.len());
            start += group.len();
        }
        Self { states, position, block_of, blocks, marked: vec![0; count], touched: Vec::new() }
    }

    fn mark(&mut self, state: usize) {
        let block = self.block_of[state];
        if self.marked[block] == 0 {
            self.touched.push(block);
        }
        let from = self.position[state];
        let to = self.blocks[block].start + self.marked[block];
        self.states.swap(from, to);
        self.position[self.states[from]] = from;
        self.position[state] = to;
        self.marked[block] += 1;
    }

    /// Splits each block that is partly marked. The smaller half becomes the new block, and is queued.
    fn split(&mut self, queue: &mut Vec<usize>) {
        while let Some(block) = self.touched.pop() {
            let Range { start, end } = self.blocks[block];
            let middle = start + std::mem::take(&mut self.marked[block]);
            if middle == end {
                continue;
            }
            let (small, large) = if middle - start <= end - middle {
                (start..middle, middle..end)
            } else {
                (middle..end, start..middle)
            };
            for &state in &self.states[small.clone()] {
                self.block_of[state] = self.blocks.len();
            }
            queue.push(self.blocks.len());
            self.blocks[block] = large;
            self.blocks.push(small);
        }
    }
}

/// The reverse transitions: for each state, the (source, class) pairs that lead to it.
struct Incoming {
    starts: Vec<usize>,
    edges: Vec<(StateId, u8)>,
}

impl Incoming {
    fn new(automaton: &Automaton) -> Self {
        let mut starts = vec![0; automaton.rights.len() + 1];
        for &target in &automaton.next {
            starts[target as usize] += 1;
        }
        for state in 1..starts.len() {
            starts[state] += starts[state - 1];
        }
        let mut edges = vec![(0, 0); automaton.next.len()];
        for (row, source) in automaton.next.chunks(automaton.stride).zip(0..) {
            for (&target, class) in row.iter().zip(0..=u8::MAX) {
                starts[target as usize] -= 1;
                edges[starts[target as usize]] = (source, class);
            }
        }
        Self { starts, edges }
    }

    fn of(&self, state: usize) -> &[(StateId, u8)] {
        &self.edges[self.starts[state]..self.starts[state + 1]]
    }
}

pub(crate) fn minimize(automaton: &Automaton) -> Automaton {
    let incoming = Incoming::new(automaton);
    let mut partition = Partition::by_rights(automaton);
    let mut queue: Vec<usize> = (0..partition.blocks.len()).collect();
    let mut sources = vec![Vec::new(); automaton.stride];
    let mut classes = Vec::new();
    while let Some(block) = queue.pop() {
        for &state in &partition.states[partition.blocks[block].clone()] {
            for &(source, class) in incoming.of(state) {
                let sources = &mut sources[usize::from(class)];
                if sources.is_empty() {
                    classes.push(usize::from(class));
                }
                sources.push(source);
            }
        }
        for class in classes.drain(..) {
            for source in sources[class].drain(..) {
                partition.mark(source as usize);
            }
            partition.split(&mut queue);
        }
    }

    // Number the blocks by their first state, which preserves the order in which the states were discovered.
    let mut numbers: Vec<Option<StateId>> = vec![None; partition.blocks.len()];
    let mut kept = Vec::new();
    let mut count = 0;
    let mut renamed = Vec::with_capacity(automaton.rights.len());
    for (state, &block) in partition.block_of.iter().enumerate() {
        renamed.push(*numbers[block].get_or_insert_with(|| {
            kept.push(state);
            count += 1;
            count - 1
        }));
    }
    Automaton {
        classes: automaton.classes,
        stride: automaton.stride,
        next: kept.iter().flat_map(|&state| automaton.row(state)).map(|&next| renamed[next as usize]).collect(),
        rights: kept.iter().map(|&state| automaton.rights[state]).collect(),
        starts: automaton.starts.iter().map(|&(device, state)| (device, renamed[state as usize])).collect(),
    }
}
