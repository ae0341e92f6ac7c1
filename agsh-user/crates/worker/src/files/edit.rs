//! Replaces exact substrings of a file, and leaves every other byte unchanged. Each edit takes time linear in the
//! file's size.

use std::borrow::Cow;
use std::fs::File;
use std::io;
use std::path::Path;

use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_jobs::binary;
use agsh_jobs::details::{Edit, Edited};
use agsh_jobs::job::Failure;
use memchr::memmem::{self, Finder};
use memchr::{memchr, memchr_iter};
use nix::unistd::{AccessFlags, access};

use crate::files::content::{Content, MAX_FILE_BYTES, read_from};
use crate::files::diff::{self, Unchanged};
use crate::files::escapes;
use crate::files::failure::failure;
use crate::files::open::{open_to_read, real_path};
use crate::files::replace::{check_writable, rewrite};
use crate::files::target::Target;
use crate::limiter::JobLimiter;
use crate::state::Worker;

/// How many copies of the file, the edits and the diff the worker may hold at once. They are used to estimate a call's
/// memory.
const FILE_COPIES: usize = 6;
const EDIT_COPIES: usize = 4;
const DIFF_COPIES: usize = 2;
/// The diff must fit in one message to the broker.
const MAX_DIFF_BYTES: usize = 24 << 20;
const BOM: &str = "\u{feff}";

pub(crate) fn edit(
    worker: &Worker,
    limiter: &JobLimiter<'_>,
    path: &Path,
    edits: &[Edit],
    dry_run: bool,
    may_stage: bool,
) -> Result<Edited, Failure> {
    let path_check = &worker.children.path_check;
    let need = if dry_run { Rights::READ } else { Rights::READ | Rights::WRITE };
    let edit = || {
        let mut edited = Edited { diff: String::new(), replacements: 0 };
        let mut change = |file: &File| {
            let (content, result) = apply_to_file(limiter, path, file, edits)?;
            edited = result;
            Ok(content)
        };
        if dry_run {
            change(&open_to_read(path_check, path)?.0)?;
        } else {
            check_writable(&path_check.check_existing(path, need)?)?;
            let target = Target::of(worker, &real_path(path)?, need, may_stage)?;
            access(&target.path, AccessFlags::R_OK)?;
            rewrite(&target, limiter, &mut change)?;
        }
        Ok(edited)
    };
    edit().map_err(failure("edit", path, need))
}

fn apply_to_file(
    limiter: &JobLimiter<'_>,
    path: &Path,
    file: &File,
    edits: &[Edit],
) -> io::Result<(Content<'static>, Edited)> {
    let for_edits = EDIT_COPIES * edits.iter().map(|edit| edit.old.len() + edit.new.len()).sum::<usize>();
    let check_file_size = |bytes: usize| {
        if bytes > MAX_FILE_BYTES {
            return Err(io::Error::other(format!("the file would be over the limit of {} MiB", MAX_FILE_BYTES >> 20)));
        }
        limiter.check_memory((for_edits + FILE_COPIES * bytes) as u64)
    };
    check_file_size(usize::try_from(file.metadata()?.len()).unwrap_or(usize::MAX))?;
    let old = read_from(file, 0, MAX_FILE_BYTES + 1)?;
    check_file_size(old.len())?;
    if binary::is_binary(&old) {
        return Err(io::Error::other(format!("it is {}, which cannot be edited", binary::media_type(&old))));
    }
    let mut new = old.clone();
    let mut unchanged = Unchanged::default();
    let mut replacements = 0;
    unchanged.push(0, 0, old.len());
    for (number, edit) in (1..).zip(edits) {
        limiter.check()?;
        let applied = apply(&new, edit, &|bytes| check_file_size(bytes).map_err(|error| error.to_string()))
            .map_err(|why| io::Error::other(format!("in edit {number}, {why}. Nothing was changed")))?;
        new = applied.content;
        unchanged = unchanged.then(&applied.unchanged);
        replacements += applied.replacements;
    }
    let diff = diff::unified(&text::from_path(path), (&old, &new), &unchanged, |bytes| {
        if bytes > MAX_DIFF_BYTES {
            return Err(io::Error::other(format!("the diff would be over the limit of {} MiB", MAX_DIFF_BYTES >> 20)));
        }
        limiter.check_memory((for_edits + old.len() + new.len() + DIFF_COPIES * bytes) as u64)
    })?;
    limiter.check()?;
    Ok((Content { old: Some(old), new: new.into() }, Edited { diff, replacements }))
}

struct Applied {
    content: Vec<u8>,
    unchanged: Unchanged,
    replacements: usize,
}

/// Returns `content` with each CRLF replaced by LF.
fn crlf_to_lf(content: &[u8]) -> Cow<'_, [u8]> {
    let mut plain = Vec::new();
    let mut copied = 0;
    for at in memmem::find_iter(content, b"\r\n") {
        plain.extend(&content[copied..at]);
        copied = at + 1;
    }
    if copied == 0 {
        return content.into();
    }
    plain.extend(&content[copied..]);
    plain.into()
}

/// Applies one edit. LF and CRLF match each other, and inserted line endings follow the file's style. `check_size` is
/// called with the size of the result as it grows.
fn apply(content: &[u8], edit: &Edit, check_size: &dyn Fn(usize) -> Result<(), String>) -> Result<Applied, String> {
    let [old, new] = [&edit.old, &edit.new].map(|text| text.strip_prefix(BOM).unwrap_or(text).replace("\r\n", "\n"));
    if old.is_empty() {
        return Err("`old` is empty; give some text to replace, or use write_file".into());
    }
    // Non-ASCII text is refused only if all the file's non-ASCII bytes are invalid UTF-8. A file that already has some
    // UTF-8 characters can take more.
    if !new.is_ascii() && !content.is_ascii() && content.utf8_chunks().all(|chunk| chunk.valid().is_ascii()) {
        return Err("`new` is not ASCII, and would be garbled in this file, which is not UTF-8".into());
    }
    let old = escapes::decode(content, old)?;
    let new_with_crlf = escapes::decode(content, new.replace('\n', "\r\n"))?;
    let new = escapes::decode(content, new)?;
    let plain = crlf_to_lf(content);
    let finder = Finder::new(&old);
    check_matches(&plain, &finder, edit.all)?;

    // `in_content` maps offsets in `plain` to offsets in `content`. It must be called with ascending offsets.
    let mut crlf_offsets = memmem::find_iter(content, b"\r\n").peekable();
    let mut passed = 0;
    let mut in_content = |at: usize| {
        while crlf_offsets.next_if(|&offset| offset < at + passed).is_some() {
            passed += 1;
        }
        at + passed
    };
    let mut applied = Applied { content: Vec::new(), unchanged: Unchanged::default(), replacements: 0 };
    let mut copied = 0;
    let mut line_end = None;
    for at in finder.find_iter(&plain) {
        let start = in_content(at);
        let end = in_content(at + old.len());
        if line_end.is_none_or(|end| end < start) {
            line_end = Some(memchr(b'\n', &content[start..]).map_or(content.len(), |len| start + len));
        }
        let has_crlf = match line_end {
            Some(end) if end < content.len() => content[..end].ends_with(b"\r"),
            // A last line without a line ending uses CRLF if any other line does.
            _ => plain.len() < content.len(),
        };
        applied.unchanged.push(copied, applied.content.len(), start - copied);
        applied.content.extend(&content[copied..start]);
        applied.content.extend(if has_crlf { &new_with_crlf } else { &new });
        applied.replacements += 1;
        copied = end;
        check_size(applied.content.len())?;
    }
    applied.unchanged.push(copied, applied.content.len(), content.len() - copied);
    applied.content.extend(&content[copied..]);
    check_size(applied.content.len())?;
    Ok(applied)
}

/// Fails unless `old` occurs exactly once, or with `all` at least once. Errors are logged, so they never quote the
/// file.
fn check_matches(plain: &[u8], old: &Finder<'_>, all: bool) -> Result<(), String> {
    const LINES_NAMED: usize = 5;
    let line_of = |at: usize| (memchr_iter(b'\n', &plain[..at]).count() + 1).to_string();
    // Overlapping matches count too.
    let next = |&at: &usize| old.find(&plain[at + 1..]).map(|distance| at + 1 + distance);
    let Some(first) = old.find(plain) else {
        let mut lines = old.needle().split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
        let near = lines.find(|line| !line.is_empty()).and_then(|line| memmem::find(plain, line)).map(line_of);
        let hint =
            near.map(|line| format!(", though its first line is at line {line}; check the spaces and what follows"));
        return Err(format!("`old` is not in the file{}", hint.unwrap_or_default()));
    };
    if all || next(&first).is_none() {
        return Ok(());
    }
    let lines: Vec<_> = std::iter::successors(Some(first), next).take(LINES_NAMED).map(line_of).collect();
    Err(format!("`old` is in the file more than once (lines {}); add text around it, or set `all`", lines.join(", ")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn edited(content: &[u8], old: &str, new: &str, all: bool) -> Result<Vec<u8>, String> {
        apply(content, &Edit { old: old.into(), new: new.into(), all }, &|_| Ok(())).map(|applied| applied.content)
    }

    #[test]
    fn line_endings_the_bom_and_other_bytes_are_kept() {
        for (content, old, new, expected) in [
            (&b"a\r\nb\r\nc\r\n"[..], "a\nb", "x\ny\nz", &b"x\r\ny\r\nz\r\nc\r\n"[..]),
            (b"a\r\nb\r\nc", "\nb\n", "\n", b"a\r\nc"),
            (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
            (b"a\nb\r\nc\n", "a", "1\r\n2", b"1\n2\nb\r\nc\n"),
            (b"a\nb\r\nc\n", "b\r\n", "1\n2\n", b"a\n1\r\n2\r\nc\n"),
            (b"\xef\xbb\xbfa\n", "\u{feff}a", "b", b"\xef\xbb\xbfb\n"),
            (b"caf\xe9 a\r", "a\r", "b\r", b"caf\xe9 b\r"),
        ] {
            assert_eq!(edited(content, old, new, false).unwrap(), expected, "{old:?}");
        }
    }

    #[test]
    fn an_ambiguous_or_missing_match_is_refused() {
        assert!(edited(b"x\naaa", "aa", "b", false).unwrap_err().contains("lines 2, 2"));
        assert_eq!(edited(b"a\r\na\n", "a", "1\n2", true).unwrap(), b"1\r\n2\r\n1\n2\n");
        assert!(edited(b"x\n\tif a:", "  if a:", "", false).unwrap_err().contains("at line 2"));
        assert!(edited(b"\xe9 a", "a", "é", false).unwrap_err().contains("not UTF-8"));
    }

    #[test]
    fn an_invalid_byte_is_matched_by_its_escape() {
        assert_eq!(edited(b"\xa9 A\n", r"\xa9 A", r"\xa9 B \xe9", false).unwrap(), b"\xa9 B \\xe9\n");
        assert_eq!(edited(br"s = '\xa9'", r"\xa9", r"\xa9\xa9", false).unwrap(), br"s = '\xa9\xa9'");
        assert_eq!(edited(b"\xa9 \xc3\xa9 a", "a", "é", false).unwrap(), b"\xa9 \xc3\xa9 \xc3\xa9");
        assert!(edited(b"\xa9 '\\xa9'", r"\xa9 ", "", false).unwrap_err().contains("has both"));
    }

    /// Applies `diff` to `old`, and asserts that its line numbers and context lines are right.
    fn patched(old: &str, diff: &str) -> String {
        let old: Vec<_> = old.split_inclusive('\n').collect();
        let mut new = Vec::new();
        let mut used = 0;
        let mut lines = diff.split_inclusive('\n').skip(2).peekable();
        while let Some(header) = lines.next() {
            let range = |word: usize| {
                let range = &header.split(' ').nth(word).unwrap()[1..];
                let (start, count) = range.split_once(',').unwrap_or((range, "1"));
                let start: usize = start.parse().unwrap();
                let count: usize = count.parse().unwrap();
                (start - count.min(1), count)
            };
            let (old_start, old_count) = range(1);
            let (new_start, new_count) = range(2);
            new.extend(&old[used..old_start]);
            used = old_start;
            assert_eq!(new.len(), new_start);
            while let Some(line) = lines.next_if(|line| !line.starts_with('@')) {
                let is_unended = lines.next_if(|line| line.starts_with('\\')).is_some();
                let text = &line[1..line.len() - usize::from(is_unended)];
                if !line.starts_with('+') {
                    assert_eq!(old[used], text);
                    used += 1;
                }
                if !line.starts_with('-') {
                    new.push(text);
                }
            }
            assert_eq!((used, new.len()), (old_start + old_count, new_start + new_count));
        }
        new.extend(&old[used..]);
        new.concat()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default()
        })]

        #[test]
        fn edits_do_what_replace_does_and_their_diff_applies(
            old in "[abc\n\n]{0,120}",
            edits in prop::collection::vec(("[abc\n]{1,3}", "[abc\n]{0,6}"), 1..4),
            has_returns: bool,
        ) {
            let uses_crlf = has_returns && old.contains('\n');
            let styled = |text: &str| if uses_crlf { text.replace('\n', "\r\n") } else { text.into() };
            let mut expected = old.clone();
            let mut new = styled(&old).into_bytes();
            let mut unchanged = Unchanged::default();
            unchanged.push(0, 0, new.len());
            for (from, to) in edits {
                if expected.contains(&from) && (expected.contains('\n') || !has_returns) {
                    expected = expected.replace(&from, &to);
                    let applied = apply(&new, &Edit { old: from, new: to, all: true }, &|_| Ok(())).unwrap();
                    new = applied.content;
                    unchanged = unchanged.then(&applied.unchanged);
                }
            }
            prop_assert_eq!(text::from_bytes(&new), styled(&expected));
            let diff = diff::unified("a", (styled(&old).as_bytes(), &new), &unchanged, |_| Ok(())).unwrap();
            prop_assert_eq!(patched(&styled(&old), &diff), styled(&expected));
        }
    }
}
