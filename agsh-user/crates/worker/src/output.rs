//! Keeps the start and the end of a command's output, since those usually hold the first error and the summary.

use std::collections::VecDeque;

use agsh_base::text;

pub(crate) struct Output {
    /// The capacity of `head`, and also of `tail`.
    half: usize,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    dropped: usize,
}

impl Output {
    pub(crate) fn new(max_bytes: usize) -> Self {
        Self { half: max_bytes / 2, head: Vec::new(), tail: VecDeque::new(), dropped: 0 }
    }

    pub(crate) fn push(&mut self, bytes: &[u8]) {
        let (first, rest) = bytes.split_at(bytes.len().min(self.half - self.head.len()));
        self.head.extend(first);
        self.tail.extend(rest);
        let excess = self.tail.len().saturating_sub(self.half);
        self.tail.drain(..excess);
        self.dropped += excess;
    }

    pub(crate) fn is_truncated(&self) -> bool {
        self.dropped > 0
    }

    pub(crate) fn into_text(mut self) -> String {
        if self.is_truncated() {
            self.head.extend(format!("\n[agsh left out {} bytes]\n", self.dropped).bytes());
        }
        self.head.extend(self.tail);
        text::from_bytes(&self.head)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keep(max_bytes: usize, parts: &[&str]) -> String {
        let mut output = Output::new(max_bytes);
        for part in parts {
            output.push(part.as_bytes());
        }
        output.into_text()
    }

    #[test]
    fn output_within_the_limit_is_whole() {
        assert_eq!(keep(4, &["aé", "b"]), "aéb");
    }

    #[test]
    fn longer_output_keeps_both_ends_and_counts_the_rest() {
        assert_eq!(keep(4, &["abc", "defg", "h"]), "ab\n[agsh left out 4 bytes]\ngh");
    }
}
