//! Replaces exact pieces of a file, and leaves every other byte as it is.

use std::fs::File;
use std::io::{self, ErrorKind, Read as _, Seek as _};
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use agsh_common::rights::Rights;
use aho_corasick::AhoCorasick;

use super::{failure, is_hard_linked, open_regular, overwrite, replace, replace_linked};
use crate::error::lock;
use crate::text;
use crate::worker::gate::Gate;
use crate::worker::messages::{Edit, Edited, Failure};
use crate::worker::pace::Pace;

/// The worker holds a file about this many times over, and the diff of the largest must fit one message.
const MAX_FILE_BYTES: usize = 4 << 20;
const COPIES: u64 = 6;
/// After this, the diff is still right, but no longer the shortest.
const DIFF_TIMEOUT: Duration = Duration::from_secs(2);
const BOM: &str = "\u{feff}";

/// Edits take turns, so that two at once on one file both take effect.
static TURN: Mutex<()> = Mutex::new(());

pub fn edit(gate: &Gate, pace: &Pace<'_>, path: &Path, edits: &[Edit], dry_run: bool) -> Result<Edited, Failure> {
    let need = if dry_run { Rights::READ } else { Rights::READ | Rights::WRITE };
    let edit = || {
        let _turn = lock(&TURN);
        let pinned = gate.existing(path, need)?;
        let is_linked = is_hard_linked(&pinned.path);
        let (mut file, size) = open_regular(&pinned.path, File::options().read(true).write(!dry_run && !is_linked), 0)?;
        check_size(usize::try_from(size).unwrap_or(usize::MAX))?;
        pace.afford(COPIES * size)?;
        let mut old = Vec::new();
        (&file).take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut old)?;
        check_size(old.len())?;
        if old.contains(&0) {
            return Err(io::Error::other(format!(
                "it is {}, which cannot be edited",
                crate::formats::binary::media_type(&old)
            )));
        }
        let (mut new, mut replacements) = (old.clone(), 0);
        for (number, edit) in (1..).zip(edits) {
            pace.check()?;
            let count;
            (new, count) = apply(&new, edit)
                .map_err(|why| io::Error::other(format!("in edit {number}, {why}. Nothing was changed")))?;
            replacements += count;
        }
        if !dry_run && new != old {
            if is_linked {
                replace_linked(gate, &pinned.path, &new)?;
            } else if let Err(error) = replace(gate, &file, &pinned.path.canonicalize()?, &new) {
                // The run may not make a file there, or a new one could not have the old one's owner and attributes.
                if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) {
                    return Err(error);
                }
                file.rewind()?;
                overwrite(&file, &new)?;
            }
        }
        Ok(Edited { diff: diff(path, &old, &new), replacements })
    };
    edit().map_err(failure("edit", path, need))
}

fn check_size(bytes: usize) -> io::Result<()> {
    if bytes > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("the file would be over the limit of {} MiB", MAX_FILE_BYTES >> 20)));
    }
    Ok(())
}

/// The edited content, and how many places changed. Line ends match in either style, and new ones take the file's.
fn apply(content: &[u8], edit: &Edit) -> Result<(Vec<u8>, usize), String> {
    let [old, new] = [&edit.old, &edit.new].map(|text| text.strip_prefix(BOM).unwrap_or(text).replace("\r\n", "\n"));
    if old.is_empty() {
        return Err("`old` is empty; give some text to replace, or use write_file".into());
    }
    if !new.is_ascii() && str::from_utf8(content).is_err() {
        return Err("`new` is not ASCII, and would be garbled in this file, which is not UTF-8".into());
    }
    // `returns` has the place in `plain` of each newline that lost its carriage return.
    let (mut plain, mut returns) = (Vec::with_capacity(content.len()), Vec::new());
    for (at, &byte) in content.iter().enumerate() {
        if content[at..].starts_with(b"\r\n") { returns.push(plain.len()) } else { plain.push(byte) }
    }
    let starts = places(&plain, &old, edit.all)?;
    let in_content = |at: usize| at + returns.partition_point(|&newline| newline < at);
    let with_returns = new.replace('\n', "\r\n");
    let (mut edited, mut copied, mut line_end) = (Vec::new(), 0, None);
    for &start in &starts {
        // A last line with no end follows the one before it.
        if line_end.is_none_or(|end| end < start) {
            line_end =
                Some(plain[start..].iter().position(|&byte| byte == b'\n').map_or(usize::MAX, |len| start + len));
        }
        let newline = line_end.filter(|&end| end < usize::MAX);
        let has_return = match newline {
            Some(newline) => returns.binary_search(&newline).is_ok(),
            None => !returns.is_empty(),
        };
        edited.extend(&content[copied..in_content(start)]);
        edited.extend(if has_return { &with_returns } else { &new }.bytes());
        copied = in_content(start + old.len());
        check_size(edited.len()).map_err(|error| error.to_string())?;
    }
    edited.extend(&content[copied..]);
    check_size(edited.len()).map_err(|error| error.to_string())?;
    Ok((edited, starts.len()))
}

/// Where `old` starts. No error quotes the file, since errors are logged.
fn places(plain: &[u8], old: &str, all: bool) -> Result<Vec<usize>, String> {
    const LINES_NAMED: usize = 5;
    let finder = |text: &str| AhoCorasick::new([text]).map_err(|error| error.to_string());
    let line_of = |at: usize| (plain[..at].split(|&byte| byte == b'\n').count()).to_string();
    let exact = finder(old)?;
    let starts: Vec<_> = if all {
        exact.find_iter(plain).map(|found| found.start()).collect()
    } else {
        exact.find_overlapping_iter(plain).take(LINES_NAMED).map(|found| found.start()).collect()
    };
    match starts[..] {
        [] => {
            let first_line = old.lines().map(str::trim).find(|line| !line.is_empty()).unwrap_or(old);
            let near = finder(first_line)?.find(plain).map(|found| line_of(found.start()));
            let hint = near
                .map(|line| format!(", though its first line is at line {line}; check the spaces and what follows"));
            Err(format!("`old` is not in the file{}", hint.unwrap_or_default()))
        }
        [_, _, ..] if !all => Err(format!(
            "`old` is in the file more than once (lines {}); add text around it, or set `all`",
            starts.into_iter().map(line_of).collect::<Vec<_>>().join(", ")
        )),
        _ => Ok(starts),
    }
}

fn diff(path: &Path, old: &[u8], new: &[u8]) -> String {
    let ([old, new], name) = ([old, new].map(text::from_bytes), text::from_path(path));
    let diff = similar::TextDiff::configure().timeout(DIFF_TIMEOUT).diff_lines(&old, &new);
    diff.unified_diff().header(&name, &name).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edited(content: &[u8], old: &str, new: &str, all: bool) -> Result<Vec<u8>, String> {
        apply(content, &Edit { old: old.into(), new: new.into(), all }).map(|(content, _)| content)
    }

    #[test]
    fn line_ends_marks_and_other_bytes_are_kept() {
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
    fn a_place_that_is_not_certain_is_refused() {
        assert!(edited(b"x\naaa", "aa", "b", false).unwrap_err().contains("lines 2, 2"));
        assert_eq!(edited(b"a\r\na\n", "a", "1\n2", true).unwrap(), b"1\r\n2\r\n1\n2\n");
        assert!(edited(b"x\n\tif a:", "  if a:", "", false).unwrap_err().contains("at line 2"));
        assert!(edited(b"\xe9 a", "a", "é", false).unwrap_err().contains("not UTF-8"));
    }
}
