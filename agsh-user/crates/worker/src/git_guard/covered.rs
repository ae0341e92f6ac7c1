//! Handles git config files that contain credentials. The run sees a redacted copy, and git's changes to that copy are
//! applied to the real file too.

use std::fs::File;
use std::io::{self, Seek as _};
use std::os::unix::fs::FileExt as _;

use agsh_git::files;
use agsh_manifest::redact::without_credentials;
use agsh_sandbox::Covered;

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|&byte| byte == b'\n')
}

/// Returns the real file's content, and `proposed` with its redacted lines restored. Each real line is restored at most
/// once.
pub(super) fn with_credentials(covered: &Covered, proposed: &[u8]) -> Option<(Vec<u8>, Vec<u8>)> {
    (&covered.real).rewind().ok()?;
    let present = files::read_open(&covered.real).ok()?;
    let shown = without_credentials(&present);
    let mut hidden: Vec<_> = lines(&shown).zip(lines(&present)).filter(|(shown, real)| shown != real).collect();
    let mut restored = Vec::new();
    for line in lines(proposed) {
        match hidden.iter().position(|(shown, _)| *shown == line) {
            Some(at) => restored.extend_from_slice(hidden.remove(at).1),
            None => restored.extend_from_slice(line),
        }
    }
    Some((present, restored))
}

pub(super) fn write(covered: &Covered, content: &[u8]) -> io::Result<()> {
    overwrite(&covered.real, content)?;
    overwrite(&covered.shown, &without_credentials(content))
}

/// Overwrites `file`, and pads with newlines instead of truncating. The kernel would check a truncation against the
/// file's path.
fn overwrite(file: &File, content: &[u8]) -> io::Result<()> {
    let mut padded = content.to_vec();
    padded.resize(content.len().max(usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?), b'\n');
    file.write_all_at(&padded, 0)
}
