//! A Bloom-style filter that skips the patterns which cannot apply to a path. That is nearly all of them.
//!
//! Each name hashes to one of 64 values. A path that a pattern covers contains all of the pattern's literal names, and an
//! ancestor of such a path that the pattern protects ends in one of them.

use agsh_patterns::pattern::{Part, Pattern, Subject};

use crate::model::rules::List;

/// The indexes of a list, of its rule, and of that rule's pattern.
pub(crate) type PatternIndex = (usize, usize, usize);

#[derive(Clone, Debug)]
pub(crate) struct Prefilter {
    patterns: Vec<PatternIndex>,
    /// For each 64 patterns and each of a name's 64 hashes, a bit for each pattern that has such a name.
    blocks: Vec<[u64; 64]>,
}

fn hash(name: &[u8]) -> usize {
    (name.iter().fold(0_u32, |hash, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x9e37_79b1)) >> 26) as usize
}

fn literal_names(pattern: &Pattern) -> impl Iterator<Item = &[u8]> {
    let parts = if let Pattern::Path(parts) = pattern { parts.as_slice() } else { &[] };
    parts.iter().filter_map(|part| if let Part::Literal(name) = part { Some(name.as_bytes()) } else { None })
}

impl Prefilter {
    pub(crate) fn new(lists: &[List]) -> Self {
        let mut filter = Self { patterns: Vec::new(), blocks: Vec::new() };
        for (list, List { rules, .. }) in lists.iter().enumerate() {
            for (rule, patterns) in rules.iter().map(|rule| rule.patterns.iter()).enumerate() {
                for (index, pattern) in patterns.enumerate() {
                    filter.add((list, rule, index), pattern);
                }
            }
        }
        filter
    }

    fn add(&mut self, index: PatternIndex, pattern: &Pattern) {
        let (block, bit) = (self.patterns.len() / 64, self.patterns.len() % 64);
        self.patterns.push(index);
        self.blocks.resize(block + 1, [0; 64]);
        for name in literal_names(pattern) {
            self.blocks[block][hash(name)] |= 1 << bit;
        }
    }

    pub(crate) fn candidates(&self, subject: &Subject) -> impl Iterator<Item = PatternIndex> + use<'_> {
        let mut last = None;
        let mut is_absent = [u64::MAX; 64];
        if let Subject::Path(names) = subject {
            for hash in names.iter().map(|name| hash(name)) {
                last = Some(hash);
                is_absent[hash] = 0;
            }
        }
        self.blocks.iter().zip(self.patterns.chunks(64)).flat_map(move |(block, patterns)| {
            let need_more = block.iter().zip(&is_absent).fold(0, |all, (have, is_absent)| all | have & is_absent);
            let mut left = !need_more | last.map_or(0, |last| block[last]);
            std::iter::from_fn(move || {
                let next = patterns.get(left.trailing_zeros() as usize)?;
                left &= left - 1;
                Some(*next)
            })
        })
    }
}
