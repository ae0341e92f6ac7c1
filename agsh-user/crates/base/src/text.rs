//! Decodes, escapes and truncates untrusted text, such as paths and output from a run, so that it is safe to log or
//! show.

use std::ffi::{OsStr, OsString};
use std::fmt::Write as _;
use std::os::unix::ffi::{OsStrExt as _, OsStringExt as _};
use std::path::PathBuf;

/// The longest text that [`clip`] leaves unchanged. It has room for a path of `PATH_MAX` and a sentence about it.
const MAX_CLIPPED_BYTES: usize = 8 << 10;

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

/// Applies [`from_bytes`] to a path or an argument.
pub fn from_os(name: impl AsRef<OsStr>) -> String {
    from_bytes(name.as_ref().as_bytes())
}

/// Like [`from_os`], but reversible by [`to_path`]. A backslash that would be read as the start of an escape is written
/// as `\x5c`.
pub fn from_path(path: impl AsRef<OsStr>) -> String {
    let bytes = path.as_ref().as_bytes();
    let spell = |at| if escaped_byte(&bytes[at..]).is_some() { br"\x5c" } else { &bytes[at..=at] };
    from_bytes(&(0..bytes.len()).flat_map(spell).copied().collect::<Vec<_>>())
}

/// Reverses [`from_path`].
pub fn to_path(text: &str) -> PathBuf {
    let mut rest = text.as_bytes();
    let mut bytes = Vec::with_capacity(text.len());
    while let Some(&first) = rest.first() {
        let (byte, len) = escaped_byte(rest).map_or((first, 1), |byte| (byte, 4));
        bytes.push(byte);
        rest = &rest[len..];
    }
    OsString::from_vec(bytes).into()
}

/// Decodes the `\xNN` escape at the start of `text`. Only the escapes that [`from_path`] writes are recognized, so a
/// name such as systemd's `a\x2db` stays literal.
pub fn escaped_byte(text: &[u8]) -> Option<u8> {
    let digits = text.strip_prefix(br"\x")?.get(..2).filter(|digits| !digits.iter().any(u8::is_ascii_uppercase))?;
    let mut byte = [0];
    hex::decode_to_slice(digits, &mut byte).ok()?;
    let [byte] = byte;
    (!byte.is_ascii() || byte == b'\\').then_some(byte)
}

/// Replaces the directory `from` with `to` wherever it is a whole path or the start of one. The root is never replaced.
pub fn replace_path(text: &str, from: &str, to: &str) -> String {
    let is_in_a_name = |c: char| c.is_alphanumeric() || matches!(c, '_' | '-' | '.');
    if from.len() <= 1 {
        return text.into();
    }
    let mut replaced = String::new();
    let mut done = 0;
    for (start, _) in text.match_indices(from) {
        let before = &text[..start];
        let after = &text[start + from.len()..];
        // A path also starts after a flag such as -I, and after an escaped line break in JSON.
        let lead = before.strip_suffix(char::is_alphabetic).filter(|rest| rest.ends_with(['\\', '-']));
        if (lead.is_some() || !before.ends_with(is_in_a_name))
            && !after.trim_start_matches('.').starts_with(is_in_a_name)
        {
            replaced.extend([&text[done..start], to]);
            done = start + from.len();
        }
    }
    replaced + &text[done..]
}

/// Limits the length of a text that an agent controls. The middle is removed, because an error ends with its cause.
pub fn clip(text: &str) -> String {
    if text.len() <= MAX_CLIPPED_BYTES {
        return text.into();
    }
    let half = MAX_CLIPPED_BYTES / 2;
    format!("{}...{}", &text[..text.floor_char_boundary(half)], &text[text.ceil_char_boundary(text.len() - half)..])
}

/// Formats a command for a person. A shell's `-c` is left out, since agents wrap each of their commands in one.
pub fn command_line(argv: &[String]) -> String {
    let name = argv.first().and_then(|program| program.rsplit('/').next()).unwrap_or_default();
    if let [_, flags @ .., script] = argv
        && ["sh", "bash", "zsh", "dash"].contains(&name)
        && flags.iter().all(|flag| flag.starts_with('-'))
        && flags.iter().any(|flag| !flag.starts_with("--") && flag.contains('c'))
    {
        return script.clone();
    }
    let is_plain = |word: &str| !word.is_empty() && !word.contains(|c: char| c.is_whitespace() || c == '\'');
    let quote =
        |word: &String| if is_plain(word) { word.clone() } else { format!("'{}'", word.replace('\'', r"'\''")) };
    argv.iter().map(quote).collect::<Vec<_>>().join(" ")
}

/// Keeps at most the last `bytes` bytes of `text`, cutting at a character boundary.
pub fn keep_end(text: &mut String, bytes: usize) {
    text.drain(..text.ceil_char_boundary(text.len().saturating_sub(bytes)));
}

/// Escapes every character that could move a terminal's cursor, start a new line or change the direction of text.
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

/// Quotes the start of a caller's input for an error message. A gRPC error travels in a header, and clients accept only
/// a few kilobytes of those.
pub fn quoted(input: &str) -> String {
    const MAX_CHARS: usize = 64;
    format!("`{}`", printable(&input.chars().take(MAX_CHARS).collect::<String>()))
}

/// Like [`printable`], but keeps line breaks and tabs.
pub fn printable_lines(text: &str) -> String {
    let line = |line: &str| line.split('\t').map(printable).collect::<Vec<_>>().join("\t");
    text.split('\n').map(line).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_that_are_not_utf8_are_spelled_out() {
        assert_eq!(from_bytes(b"caf\xc3\xa9\xff"), "café\\xff");
    }

    #[test]
    fn every_path_has_a_spelling_of_its_own() {
        let pieces: [&[u8]; 7] = [b"\\", b"x", b"ff", b"5c", b"\xff", b"\xc3", b"\xa9"];
        for number in 0..7_usize.pow(5) {
            let name: Vec<u8> = (0..5).flat_map(|place| pieces[number / 7_usize.pow(place) % 7]).copied().collect();
            assert_eq!(to_path(&from_path(OsStr::from_bytes(&name))).as_os_str().as_bytes(), name);
        }
        assert_eq!(from_path(r"a\x2db"), r"a\x2db");
    }

    #[test]
    fn a_directory_is_replaced_only_where_a_path_starts_with_it() {
        let text = r"/ws /ws/a -I/ws \n/ws. /wsx /ws.old /mnt/ws";
        assert_eq!(replace_path(text, "/ws", "W"), r"W W/a -IW \nW. /wsx /ws.old /mnt/ws");
        assert_eq!(replace_path(text, "/", "W"), text);
    }

    #[test]
    fn a_long_text_is_clipped() {
        assert_eq!(clip(&"é".repeat(1 << 20)).len(), MAX_CLIPPED_BYTES + 3);
    }

    #[test]
    fn escapes_and_direction_marks_become_text() {
        assert_eq!(printable("é\x1b[2J\n\u{9b}\u{202e}"), "é\\u{1b}[2J\\n\\u{9b}\\u{202e}");
    }
}
