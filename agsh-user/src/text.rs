//! Keeps text that came from a run from being anything but text.

use std::ffi::OsStr;
use std::fmt::Write as _;
use std::os::unix::ffi::OsStrExt as _;

/// Decodes `bytes` as UTF-8, and writes each byte that is not as `\xNN`.
pub fn from_bytes(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        for byte in chunk.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

/// [`from_bytes`] for a path or an argument.
pub fn from_os(name: impl AsRef<OsStr>) -> String {
    from_bytes(name.as_ref().as_bytes())
}

/// Escapes whatever could move a terminal's cursor, start a line or reorder what is shown.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control()
            || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_that_are_not_utf8_are_spelled_out() {
        assert_eq!(from_bytes(b"caf\xc3\xa9\xff"), "café\\xff");
    }

    #[test]
    fn escapes_and_direction_marks_become_text() {
        assert_eq!(printable("é\x1b[2J\n\u{9b}\u{202e}"), "é\\u{1b}[2J\\n\\u{9b}\\u{202e}");
    }
}
