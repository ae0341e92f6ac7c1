//! Text that takes the place of a credential without being one.

/// What the log has in place of a credential, whatever its length.
pub const MARK: &str = "[redacted]";

/// Whether the value at the start of `text` only stands for a credential, as a variable or a placeholder does.
pub fn is_stand_in(text: &str) -> bool {
    let ends_here = |rest: &str| !rest.starts_with(|c: char| c.is_alphanumeric());
    let is_variable = |name: &str| {
        name.starts_with(['{', '('])
            || (name.starts_with(|c: char| c.is_ascii_uppercase())
                && ends_here(name.trim_start_matches(|c: char| matches!(c, 'A'..='Z' | '0'..='9' | '_'))))
    };
    text.starts_with("agsh-placeholder-")
        || text.strip_prefix(MARK).or(text.strip_prefix('*')).is_some_and(ends_here)
        || text.strip_prefix('$').is_some_and(is_variable)
}
