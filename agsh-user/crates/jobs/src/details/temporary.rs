//! The names of the temporary files that the worker creates while it replaces a file.

const TEMPORARY_PREFIX: &str = ".agsh-";

/// Returns the name that a new file has briefly, before it replaces another.
pub fn temporary_name(number: u64) -> String {
    format!("{TEMPORARY_PREFIX}{number:016x}")
}

pub fn is_temporary_name(name: &[u8]) -> bool {
    let digits = name.strip_prefix(TEMPORARY_PREFIX.as_bytes());
    digits.is_some_and(|digits| digits.len() == 16 && digits.iter().all(u8::is_ascii_hexdigit))
}
