//! A Bloom-style filter that skips the patterns which cannot apply to a path. That is nearly all of them.
//!
//! Each name hashes to one of 64 bits. A path that a pattern covers contains all of the pattern's literal names, and an
//! ancestor of such a path that the pattern protects ends in one of them.

use agsh_patterns::pattern::{Part, Pattern, Subject};

use crate::model::rules::List;

/// The indexes of a list, of its rule, and of that rule's pattern.
pub(crate) type PatternIndex = (usize, usize, usize);

#[derive(Clone, Debug)]
pub(crate) struct Prefilter(Vec<(u64, PatternIndex)>);

fn bit(name: &[u8]) -> u64 {
    let hash = name.iter().fold(0_u32, |hash, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x9e37_79b1));
    1 << (hash >> 26)
}

fn literal_names(pattern: &Pattern) -> u64 {
    let Pattern::Path(parts) = pattern else { return 0 };
    parts.iter().fold(0, |bits, part| if let Part::Literal(name) = part { bits | bit(name.as_bytes()) } else { bits })
}

impl Prefilter {
    pub(crate) fn new(lists: &[List]) -> Self {
        let mut all = Vec::new();
        for (list, List { rules, .. }) in lists.iter().enumerate() {
            for (rule, patterns) in rules.iter().map(|rule| rule.patterns.iter()).enumerate() {
                all.extend(patterns.enumerate().map(|(index, pattern)| (literal_names(pattern), (list, rule, index))));
            }
        }
        Self(all)
    }

    pub(crate) fn candidates(&self, subject: &Subject) -> impl Iterator<Item = PatternIndex> + use<'_> {
        let mut last = 0;
        let mut all = 0;
        if let Subject::Path(names) = subject {
            for name in names {
                last = bit(name);
                all |= last;
            }
        }
        self.0.iter().filter(move |(needed, _)| needed & !all == 0 || needed & last != 0).map(|(_, index)| *index)
    }
}
