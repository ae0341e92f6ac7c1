//! Writes changes as a patch in git's format.

use std::fmt::Write as _;
use std::os::unix::ffi::OsStrExt as _;
use std::path::Path;
use std::time::{Duration, Instant};

use agsh_base::text;
use similar::{Algorithm, DiffOp, DiffTag};

use crate::state::State;
use crate::store::Store;

const CONTEXT_LINES: usize = 3;
/// After this long, the rest of a file's diff is correct but not the shortest.
const DIFF_TIMEOUT: Duration = Duration::from_secs(2);
const LINK_MODE: &str = "120000";

/// One side of a file's diff.
struct Blob {
    mode: &'static str,
    bytes: Vec<u8>,
}

/// Returns `None` for anything that git does not track.
fn blob(store: &Store, state: &State) -> anyhow::Result<Option<Blob>> {
    Ok(match state {
        State::File { mode, content } => Some(Blob {
            mode: if mode & 0o100 == 0 { "100644" } else { "100755" },
            bytes: store.objects.read(*content)?,
        }),
        State::Link { target } => {
            Some(Blob { mode: LINK_MODE, bytes: text::to_path(target).as_os_str().as_bytes().into() })
        }
        _ => None,
    })
}

/// Returns the patch for the file `name`, which is empty if git would see no change. A binary file is compared by
/// lines too, as by `git diff --text`, since `git apply` takes that in any repository.
pub fn file_patch(store: &Store, name: &Path, before: &State, after: &State) -> anyhow::Result<Vec<u8>> {
    let mut patch = Vec::new();
    match (blob(store, before)?, blob(store, after)?) {
        (Some(old), Some(new)) if (old.mode == LINK_MODE) != (new.mode == LINK_MODE) => {
            write_diff(&mut patch, name, Some(&old), None);
            write_diff(&mut patch, name, None, Some(&new));
        }
        (old, new) => write_diff(&mut patch, name, old.as_ref(), new.as_ref()),
    }
    Ok(patch)
}

fn write_diff(patch: &mut Vec<u8>, name: &Path, old: Option<&Blob>, new: Option<&Blob>) {
    let old_name = quoted("a/", name);
    let new_name = quoted("b/", name);
    let modes = match (old, new) {
        (None, None) => return,
        (None, Some(new)) => format!("new file mode {}\n", new.mode),
        (Some(old), None) => format!("deleted file mode {}\n", old.mode),
        (Some(old), Some(new)) if old.mode != new.mode => format!("old mode {}\nnew mode {}\n", old.mode, new.mode),
        (Some(old), Some(new)) if old.bytes == new.bytes => return,
        (Some(_), Some(_)) => String::new(),
    };
    patch.extend(format!("diff --git {old_name} {new_name}\n{modes}").bytes());
    let [old_lines, new_lines] = [old, new].map(|blob| {
        blob.map_or_else(Vec::new, |blob| blob.bytes.split_inclusive(|&byte| byte == b'\n').collect::<Vec<_>>())
    });
    if old_lines == new_lines {
        return;
    }
    let old_name = old.map_or("/dev/null", |_| &old_name);
    let new_name = new.map_or("/dev/null", |_| &new_name);
    patch.extend(format!("--- {old_name}\n+++ {new_name}\n").bytes());
    let deadline = Some(Instant::now() + DIFF_TIMEOUT);
    let operations = similar::capture_diff_slices_deadline(Algorithm::Myers, &old_lines, &new_lines, deadline);
    // The counts are kept here, since an operation that only inserts or deletes need not know its place on the other side.
    let mut growth = 0_isize;
    for hunk in similar::group_diff_ops(operations, CONTEXT_LINES) {
        write_hunk(patch, &hunk, &old_lines, &new_lines, &mut growth);
    }
}

/// `growth` is by how many lines the earlier hunks have lengthened the file.
fn write_hunk(patch: &mut Vec<u8>, hunk: &[DiffOp], old: &[&[u8]], new: &[&[u8]], growth: &mut isize) {
    let old_len: usize = hunk.iter().map(|operation| operation.old_range().len()).sum();
    let new_len: usize = hunk.iter().map(|operation| operation.new_range().len()).sum();
    let old_start = hunk.iter().map(DiffOp::old_range).find(|range| !range.is_empty()).map_or(0, |range| range.start);
    let new_start = old_start.saturating_add_signed(*growth);
    *growth += new_len.cast_signed() - old_len.cast_signed();
    let range = |start: usize, len: usize| format!("{},{len}", start + usize::from(len > 0));
    patch.extend(format!("@@ -{} +{} @@\n", range(old_start, old_len), range(new_start, new_len)).bytes());
    let mut write_lines = |sign: u8, lines: &[&[u8]]| {
        for line in lines {
            patch.push(sign);
            patch.extend_from_slice(line);
            if !line.ends_with(b"\n") {
                patch.extend_from_slice(b"\n\\ No newline at end of file\n");
            }
        }
    };
    for operation in hunk {
        let (tag, old_range, new_range) = operation.as_tag_tuple();
        if tag == DiffTag::Equal {
            write_lines(b' ', &old[old_range]);
        } else {
            write_lines(b'-', &old[old_range]);
            write_lines(b'+', &new[new_range]);
        }
    }
}

/// Quotes a name as git does, if it has anything but plain ASCII.
fn quoted(prefix: &str, name: &Path) -> String {
    let bytes = name.as_os_str().as_bytes();
    let is_plain = |byte: &u8| byte.is_ascii_graphic() && !b"\"\\".contains(byte);
    let mut escaped = String::from(prefix);
    for byte in bytes {
        if is_plain(byte) || *byte == b' ' {
            escaped.push(char::from(*byte));
        } else {
            let _ = write!(escaped, "\\{byte:03o}");
        }
    }
    if bytes.iter().all(is_plain) { escaped } else { format!("\"{escaped}\"") }
}

/// Returns the lines of a patch in a form that is safe to show. The hunks of a binary file become one line.
pub fn displayed(patch: &[u8]) -> Vec<String> {
    let is_binary = patch.contains(&0);
    let lines = patch.strip_suffix(b"\n").into_iter().flat_map(|patch| patch.split(|&byte| byte == b'\n'));
    let lines = lines.take_while(|line| !is_binary || !line.starts_with(b"@@"));
    let show = |line: &[u8]| {
        text::printable(&text::from_bytes(line.strip_suffix(b"\r").unwrap_or(line)).replace('\t', "    "))
    };
    lines.map(show).chain(is_binary.then(|| "Binary files differ".into())).collect()
}
