//! Functions for use inside a fuzz target.

use agsh_base::text;

/// Splits `input` into `N - 1` lines and the remainder. Missing parts are empty.
pub fn lines<const N: usize>(input: &[u8]) -> [&[u8]; N] {
    let mut lines = input.splitn(N, |&byte| byte == b'\n');
    std::array::from_fn(|_| lines.next().unwrap_or_default())
}

/// Asserts that the error's text is not empty, and has no character that could control a terminal.
#[track_caller]
pub fn assert_printable(error: impl std::fmt::Display) {
    let text = error.to_string();
    assert!(!text.is_empty() && text::printable_lines(&text) == text, "{text:?}");
}
