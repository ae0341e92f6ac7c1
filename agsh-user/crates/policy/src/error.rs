//! The error type for a policy that cannot be read, parsed, compiled or allowed.

use std::path::Path;

use agsh_base::text;

/// An error in a policy. Every message is complete by itself, and is safe to print on a terminal.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A mistake in a file, shown with its line and column.
    #[error("{0}")]
    InFile(String),
    #[error("cannot read {path}: {cause}")]
    Unreadable { path: String, cause: std::io::Error },
    /// A problem with the policy as a whole, which has no single position in a file.
    #[error("{}", text::printable(.0))]
    Invalid(String),
    #[error("{} is above this host's ceiling: it would allow {}. \
         Narrow the rule, or ask the operator to raise {ceiling}",
        text::printable(.rule), text::printable(.example))]
    AboveCeiling { rule: String, example: String, ceiling: String },
    #[error("{} goes beyond the parent: it would allow {}, which the parent does not have. Narrow the rule",
        text::printable(.rule), text::printable(.example))]
    AboveParent { rule: String, example: String },
    #[error(
        "the manifest is too complex: it passes the limit of {limit} {what}. Use fewer rules that have wildcards \
         in several places, such as `**/a/**/b` or `*a*b*`, or name a directory in place of its files"
    )]
    TooComplex { what: &'static str, limit: usize },
}

impl Error {
    pub fn unreadable(path: &Path, cause: std::io::Error) -> Self {
        Self::Unreadable { path: text::printable(&text::from_os(path)), cause }
    }
}

/// Returns advice for an unknown `word`: the most similar of the `known` words, or else all of them.
pub fn suggest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    /// The lowest Jaro similarity at which a guess is more likely to help than to mislead.
    const ALIKE: f64 = 0.75;
    /// Only this many characters are compared, because comparing takes quadratic time. No known word is longer.
    const MAX_COMPARED: usize = 64;

    let known: Vec<&str> = known.into_iter().collect();
    let word: String = word.chars().take(MAX_COMPARED).collect::<String>().to_lowercase();
    let nearest = known.iter().map(|name| (strsim::jaro(&word, name), name)).max_by(|a, b| a.0.total_cmp(&b.0));
    match nearest {
        Some((likeness, name)) if likeness >= ALIKE => format!("did you mean `{name}`?"),
        _ => format!("use one of: {}", known.join(", ")),
    }
}

/// Shortens an error's message for the log. It leaves out the quoted line of a file, which can hold a credential.
pub fn in_one_line(message: &str) -> String {
    let mut lines = message.lines().map(str::trim);
    let first = lines.next().unwrap_or_default();
    let place = lines.next().and_then(|line| line.strip_prefix("--> ")).map(|place| format!(" ({place})"));
    text::clip(&format!("{first}{}", place.unwrap_or_default()))
}
