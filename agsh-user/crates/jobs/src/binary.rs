//! Distinguishes text from binary data, and describes binary data by its media type and hash.

use std::io::{self, Read};

use agsh_base::hash::{Sha256, sha256_hex};
use serde::{Deserialize, Serialize};

/// How many leading bytes are enough to identify any file format.
pub const SIGNATURE_BYTES: usize = 8 << 10;

/// The description that a result gives instead of binary data. Flatten it into a result type that has the size.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Binary {
    #[serde(rename = "type")]
    pub media_type: String,
    /// `None` for a file that is too large to hash.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
}

impl Binary {
    pub fn of(bytes: &[u8]) -> Self {
        Self { media_type: media_type(bytes).into(), sha256: Some(sha256_hex(bytes)) }
    }
}

/// Whether `bytes` contain a NUL, and so are not text in any ASCII-based encoding. git and ripgrep use the same test.
pub fn is_binary(bytes: &[u8]) -> bool {
    memchr::memchr(0, bytes).is_some()
}

/// Returns `bytes` as a string if they are UTF-8 with no NUL. `cut` says that they were truncated, and then an
/// incomplete character at the end is dropped.
pub fn as_text(bytes: &[u8], cut: bool) -> Option<&str> {
    let text = match str::from_utf8(bytes) {
        Ok(text) => text,
        Err(error) if cut && error.error_len().is_none() => str::from_utf8(&bytes[..error.valid_up_to()]).ok()?,
        Err(_) => return None,
    };
    (!is_binary(text.as_bytes())).then_some(text)
}

/// Returns the media type of data that begins with `start`.
pub fn media_type(start: &[u8]) -> &'static str {
    let start = &start[..start.len().min(SIGNATURE_BYTES)];
    // Text is checked before the signatures, because some of those are just two ASCII letters.
    if as_text(start, true).is_some() && !start.starts_with(b"%PDF") {
        return "text/plain";
    }
    match infer::get(start) {
        // Clients expect these names, and not the `audio/x-` forms that `infer` returns.
        Some(known) if known.extension() == "wav" => "audio/wav",
        Some(known) if known.extension() == "flac" => "audio/flac",
        Some(known) => known.mime_type(),
        None => "application/octet-stream",
    }
}

pub fn sha256(mut data: impl Read) -> io::Result<String> {
    let mut hash = Sha256::default();
    let mut chunk = vec![0; 64 << 10];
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
            (b"caf\xe9 au lait", "application/octet-stream"),
            (b"\xff\xfea\0", "application/octet-stream"),
            (b"\x01\0\x02", "application/octet-stream"),
        ] {
            assert_eq!(Binary::of(data), Binary { media_type: expected.into(), sha256: sha256(data).ok() });
        }
    }
}
