//! Recognizes the random part of the name of a temporary file.

use agsh_policy::glob;

/// Returns a glob that matches the names that this temporary file may have in another run.
pub(crate) fn temp_name_glob(name: &str) -> String {
    // mkstemp and similar functions generate six random characters. Python generates eight, after "tmp".
    const RANDOM: usize = 6;
    let mut glob = String::new();
    for word in name.as_bytes().chunk_by(|a, b| is_word(*a) == is_word(*b)) {
        let tail = &word[word.len().saturating_sub(RANDOM)..];
        let is_number = word.len() >= 3 && word.iter().all(u8::is_ascii_digit);
        let is_hex = word.len() >= 2 * RANDOM && word.iter().all(u8::is_ascii_hexdigit);
        let random = match word.strip_prefix(b"tmp") {
            Some(rest) if rest.len() >= RANDOM => rest.len(),
            _ if tail.len() == RANDOM && tail.iter().any(|byte| byte.is_ascii_digit() || byte.is_ascii_uppercase()) => {
                RANDOM
            }
            _ => 0,
        };
        if is_number || is_hex {
            glob += if is_number { "[0-9]*" } else { "[0-9a-f]*" };
        } else {
            glob += &(glob::escape(&word[..word.len() - random]) + &"?".repeat(random));
        }
    }
    glob
}

fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}
