//! Tells text from other data, and describes the latter, so that it need not be shown.

use std::io::{self, Read};

use agsh_base::hash::{Sha256, sha256_hex};
use serde::{Deserialize, Serialize};

/// Enough of the start of any format to know it by.
pub const SIGNATURE_BYTES: usize = 8 << 10;

/// What a result says in place of data that is not text. Flatten it into one that gives the size.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Binary {
    #[serde(rename = "type")]
    pub media_type: String,
    /// Missing for a file that is too large to hash.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
}

impl Binary {
    pub fn of(bytes: &[u8]) -> Self {
        Self { media_type: media_type(bytes).into(), sha256: Some(sha256_hex(bytes)) }
    }
}

/// Whether a file that has these bytes is no text in any ASCII-based encoding. git and ripgrep decide it the same way.
pub fn is_binary(bytes: &[u8]) -> bool {
    memchr::memchr(0, bytes).is_some()
}

/// `bytes`, if they are UTF-8 with no NUL. If they were `cut` from more, half a character at the end is dropped.
pub fn as_text(bytes: &[u8], cut: bool) -> Option<&str> {
    let text = match str::from_utf8(bytes) {
        Ok(text) => text,
        Err(error) if cut && error.error_len().is_none() => str::from_utf8(&bytes[..error.valid_up_to()]).ok()?,
        Err(_) => return None,
    };
    (!is_binary(text.as_bytes())).then_some(text)
}

/// The type of data that starts with `start`.
pub fn media_type(start: &[u8]) -> &'static str {
    let start = &start[..start.len().min(SIGNATURE_BYTES)];
    let is_control = |byte: &u8| byte.is_ascii_control() && !byte.is_ascii_whitespace();
    match start {
        // The signature of MPEG audio is loose enough to take this mark for its own.
        [0xff, 0xfe, _, _, ..] | [0xfe, 0xff, _, _, ..] => "text/plain; charset=utf-16",
        // Some signatures are two plain letters.
        _ if as_text(start, true).is_some() && !start.starts_with(b"%PDF") => "text/plain",
        _ => match infer::get(start) {
            // Clients know these two by their usual names.
            Some(known) if known.extension() == "wav" => "audio/wav",
            Some(known) if known.extension() == "flac" => "audio/flac",
            Some(known) => known.mime_type(),
            None if start.iter().any(is_control) => "application/octet-stream",
            None => "text/plain; charset=unknown-8bit",
        },
    }
}

pub fn sha256(mut data: impl Read) -> io::Result<String> {
    let (mut hash, mut chunk) = (Sha256::default(), vec![0; 64 << 10]);
    loop {
        match data.read(&mut chunk)? {
            0 => return Ok(hex::encode(hash.finish())),
            len => hash.update(&chunk[..len]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_a_character_is_text_only_at_a_cut() {
        assert_eq!((as_text(b"ab\xc3", true), as_text(b"ab\xc3", false)), (Some("ab"), None));
        assert_eq!(as_text(b"a\0b", true), None);
    }

    #[test]
    fn types_are_told_apart() {
        for (data, expected) in [
            (&b"\x89PNG\r\n\x1a\n"[..], "image/png"),
            (b"BM is how this text starts", "text/plain"),
            (b"caf\xe9 au lait", "text/plain; charset=unknown-8bit"),
            (b"\xff\xfea\0", "text/plain; charset=utf-16"),
            (b"\x01\0\x02", "application/octet-stream"),
        ] {
            assert_eq!(Binary::of(data), Binary { media_type: expected.into(), sha256: sha256(data).ok() });
        }
    }
}
