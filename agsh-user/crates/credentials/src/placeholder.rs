//! Text that takes the place of a credential without being one.

/// The text that replaces a credential in the log, whatever the credential's length.
pub const REDACTED: &str = "[redacted]";

/// Whether `text` starts with a placeholder for a credential, such as a shell variable, and not with a real one.
pub fn is_placeholder(text: &str) -> bool {
    let ends_here = |rest: &str| !rest.starts_with(|c: char| c.is_alphanumeric());
    let is_variable = |name: &str| {
        name.starts_with(['{', '('])
            || (name.starts_with(|c: char| c.is_ascii_uppercase())
                && ends_here(name.trim_start_matches(|c: char| matches!(c, 'A'..='Z' | '0'..='9' | '_'))))
    };
    text.starts_with("agsh-placeholder-")
        || text.strip_prefix(REDACTED).or(text.strip_prefix('*')).is_some_and(ends_here)
        || text.strip_prefix('$').is_some_and(is_variable)
}
