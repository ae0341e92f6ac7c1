//! The verbs show a byte that is not valid UTF-8 as the escape `\xNN`. This module keeps a write or an edit from
//! replacing the byte with those four characters.

use agsh_base::text::escaped_byte;
use agsh_jobs::binary::is_binary;
use memchr::memmem;

/// Yields the offset and the value of each `\xNN` in `text` that could stand for an invalid byte.
fn find(text: &[u8]) -> impl Iterator<Item = (usize, u8)> {
    let escapes = memmem::find_iter(text, br"\x").filter_map(|at| Some((at, escaped_byte(&text[at..])?)));
    escapes.filter(|(_, byte)| !byte.is_ascii())
}

/// Returns, for each byte value, whether `content` has that byte outside a valid UTF-8 sequence.
fn invalid_bytes(content: &[u8]) -> [bool; 256] {
    let mut is_invalid = [false; 256];
    for &byte in content.utf8_chunks().flat_map(|chunk| chunk.invalid()) {
        is_invalid[usize::from(byte)] = true;
    }
    is_invalid
}

pub(crate) fn has_any(text: &str) -> bool {
    find(text.as_bytes()).next().is_some()
}

/// Replaces each escape in `text` by its byte, if the file's `content` has that byte as invalid UTF-8. Fails if the
/// file also has the escape as literal text.
pub(crate) fn decode(content: &[u8], text: String) -> Result<Vec<u8>, String> {
    if !has_any(&text) {
        return Ok(text.into_bytes());
    }
    let is_invalid = invalid_bytes(content);
    let mut is_literal = [false; 256];
    for (_, byte) in find(content) {
        is_literal[usize::from(byte)] = true;
    }
    let text = text.as_bytes();
    let mut bytes = Vec::new();
    let mut copied = 0;
    for (at, byte) in find(text).filter(|&(_, byte)| is_invalid[usize::from(byte)]) {
        if is_literal[usize::from(byte)] {
            return Err(
                "a \\xNN could be either a byte of the file that is not UTF-8 or those four characters, since \
                the file has both; edit the text beside it instead"
                    .into(),
            );
        }
        bytes.extend(&text[copied..at]);
        bytes.push(byte);
        copied = at + 4;
    }
    bytes.extend(&text[copied..]);
    Ok(bytes)
}

/// Fails if `text`, which is to replace all of `content`, has an escape for one of the invalid bytes in `content`.
pub(crate) fn check_no_escaped_bytes(content: &[u8], text: &str) -> Result<(), &'static str> {
    let is_invalid = invalid_bytes(content);
    if !is_binary(content) && find(text.as_bytes()).any(|(_, byte)| is_invalid[usize::from(byte)]) {
        return Err("the file is not UTF-8, and the content has a \\xNN as read_file shows one of its bytes. Use \
            edit_file, which keeps those bytes, or remove the file first. Nothing was written");
    }
    Ok(())
}
