//! Builds the unified diff of an edit. It starts from the ranges that the edit is known to have left unchanged, so it
//! takes linear time.

use std::fmt::Write as _;
use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use agsh_base::text;
use memchr::{memchr, memchr_iter, memrchr};
use similar::{Algorithm, DiffTag};

const CONTEXT_LINES: usize = 3;
/// Beyond these limits the diff is still correct, but may not be minimal.
const MAX_PIECES: usize = 50_000;
const MAX_COMPARED_LINES: usize = 2000;
const MAX_COMPARING_TIME: Duration = Duration::from_millis(200);

/// An unchanged range of `len` bytes, which is at offset `old` before an edit and at offset `new` after it.
#[derive(Clone, Copy)]
struct Piece {
    old: usize,
    new: usize,
    len: usize,
}

/// The ranges that an edit left unchanged, in ascending order.
#[derive(Default)]
pub(crate) struct Unchanged(Vec<Piece>);

impl Unchanged {
    pub(crate) fn push(&mut self, old: usize, new: usize, len: usize) {
        if len > 0 {
            self.0.truncate(MAX_PIECES - 1);
            self.0.push(Piece { old, new, len });
        }
    }

    /// Returns the ranges that both this edit and the `next` one left unchanged.
    pub(crate) fn then(&self, next: &Self) -> Self {
        let mut both = Self::default();
        let mut firsts = &self.0[..];
        let mut seconds = &next.0[..];
        while let ([first, ..], [second, ..]) = (firsts, seconds) {
            let start = first.new.max(second.old);
            let end = (first.new + first.len).min(second.old + second.len);
            both.push(first.old + start - first.new, second.new + start - second.old, end.saturating_sub(start));
            if end == first.new + first.len {
                firsts = &firsts[1..];
            } else {
                seconds = &seconds[1..];
            }
        }
        both
    }
}

/// A run of whole lines that differ, as byte ranges in the old and the new content.
struct Block {
    old: Range<usize>,
    new: Range<usize>,
}

fn lines(bytes: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    bytes.split_inclusive(|&byte| byte == b'\n')
}

fn count_lines(bytes: &[u8]) -> usize {
    memchr_iter(b'\n', bytes).count() + usize::from(bytes.last().is_some_and(|&last| last != b'\n'))
}

fn total_len<'a>(lines: impl Iterator<Item = &'a [u8]>) -> usize {
    lines.map(<[u8]>::len).sum()
}

/// Shrinks `piece` to the part that consists of whole lines in both `old` and `new`.
fn whole_lines(old: &[u8], new: &[u8], piece: Piece) -> Option<Piece> {
    let bytes = &old[piece.old..piece.old + piece.len];
    let starts_line = |content: &[u8], at: usize| at == 0 || content[at - 1] == b'\n';
    let start = if starts_line(old, piece.old) && starts_line(new, piece.new) { 0 } else { memchr(b'\n', bytes)? + 1 };
    let ends_both = piece.old + piece.len == old.len() && piece.new + piece.len == new.len();
    let end = if ends_both { piece.len } else { memrchr(b'\n', bytes)? + 1 };
    (start < end).then(|| Piece { old: piece.old + start, new: piece.new + start, len: end - start })
}

/// Appends the lines of `block` that really differ to `blocks`. Its two sides share lines when an edit quotes the text
/// around a change.
fn narrow(old: &[u8], new: &[u8], mut block: Block, deadline: Instant, blocks: &mut Vec<Block>) {
    let pairs = lines(&old[block.old.clone()]).zip(lines(&new[block.new.clone()]));
    let same = total_len(pairs.map_while(|(a, b)| (a == b).then_some(a)));
    block.old.start += same;
    block.new.start += same;
    let pairs = lines(&old[block.old.clone()]).rev().zip(lines(&new[block.new.clone()]).rev());
    let same = total_len(pairs.map_while(|(a, b)| (a == b).then_some(a)));
    block.old.end -= same;
    block.new.end -= same;

    let before = &old[block.old.clone()];
    let after = &new[block.new.clone()];
    if before.is_empty() && after.is_empty() {
        return;
    }
    if count_lines(before) + count_lines(after) > MAX_COMPARED_LINES || Instant::now() > deadline {
        blocks.push(block);
        return;
    }
    let before: Vec<_> = lines(before).collect();
    let after: Vec<_> = lines(after).collect();
    let mut old_at = block.old.start;
    let mut new_at = block.new.start;
    for operation in similar::capture_diff_slices_deadline(Algorithm::Myers, &before, &after, Some(deadline)) {
        let old_end = old_at + total_len(before[operation.old_range()].iter().copied());
        let new_end = new_at + total_len(after[operation.new_range()].iter().copied());
        if operation.tag() != DiffTag::Equal {
            blocks.push(Block { old: old_at..old_end, new: new_at..new_end });
        }
        old_at = old_end;
        new_at = new_end;
    }
}

fn blocks(old: &[u8], new: &[u8], unchanged: &Unchanged) -> Vec<Block> {
    let deadline = Instant::now() + MAX_COMPARING_TIME;
    let end = Piece { old: old.len(), new: new.len(), len: 0 };
    let mut blocks = Vec::new();
    let mut old_at = 0;
    let mut new_at = 0;
    for piece in unchanged.0.iter().filter_map(|&piece| whole_lines(old, new, piece)).chain([end]) {
        narrow(old, new, Block { old: old_at..piece.old, new: new_at..piece.new }, deadline, &mut blocks);
        old_at = piece.old + piece.len;
        new_at = piece.new + piece.len;
    }
    blocks
}

/// Computes the line ranges in the hunk headers for one side of the diff. Hunks must be given in order.
#[derive(Default)]
struct Numbering {
    counted_bytes: usize,
    lines_before: usize,
}

impl Numbering {
    fn range(&mut self, content: &[u8], hunk: Range<usize>) -> String {
        self.lines_before += count_lines(&content[self.counted_bytes..hunk.start]);
        self.counted_bytes = hunk.start;
        match count_lines(&content[hunk]) {
            0 => format!("{},0", self.lines_before),
            1 => format!("{}", self.lines_before + 1),
            count => format!("{},{count}", self.lines_before + 1),
        }
    }
}

/// Returns the unified diff from `old` to `new`. `check_size` is called with the diff's length as it grows.
pub(crate) fn unified(
    name: &str,
    (old, new): (&[u8], &[u8]),
    unchanged: &Unchanged,
    check_size: impl Fn(usize) -> io::Result<()>,
) -> io::Result<String> {
    let add = |diff: &mut String, sign: char, bytes: &[u8]| {
        for line in lines(bytes) {
            check_size(diff.len() + line.len())?;
            diff.push(sign);
            diff.push_str(&text::from_bytes(line));
            if !line.ends_with(b"\n") {
                diff.push_str("\n\\ No newline at end of file\n");
            }
        }
        check_size(diff.len())
    };
    let blocks = blocks(old, new, unchanged);
    let mut diff = if blocks.is_empty() { String::new() } else { format!("--- {name}\n+++ {name}\n") };
    let mut old_numbers = Numbering::default();
    let mut new_numbers = Numbering::default();
    for hunk in blocks.chunk_by(|a, b| count_lines(&old[a.old.end..b.old.start]) <= 2 * CONTEXT_LINES) {
        let first = &hunk[0];
        let last = &hunk[hunk.len() - 1];
        let before = total_len(lines(&old[..first.old.start]).rev().take(CONTEXT_LINES));
        let after = total_len(lines(&old[last.old.end..]).take(CONTEXT_LINES));
        let old_range = old_numbers.range(old, first.old.start - before..last.old.end + after);
        let new_range = new_numbers.range(new, first.new.start - before..last.new.end + after);
        let _ = writeln!(diff, "@@ -{old_range} +{new_range} @@");
        let mut shown = first.old.start - before;
        for block in hunk {
            add(&mut diff, ' ', &old[shown..block.old.start])?;
            add(&mut diff, '-', &old[block.old.clone()])?;
            add(&mut diff, '+', &new[block.new.clone()])?;
            shown = block.old.end;
        }
        add(&mut diff, ' ', &old[shown..shown + after])?;
    }
    Ok(diff)
}
