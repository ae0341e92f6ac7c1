//! The kinds of text that are searched for credentials.

/// What kind of text is searched. Each finds all that the one before it does, and takes more for a credential.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// A rule or a URL, which `replay` and `learn` read back.
    Name,
    /// agsh's own words, which may quote a run's.
    Message,
    /// A file's content, or another argument of a verb.
    Data,
    /// A command line, a prompt, or other words of a person or an agent.
    Typed,
}
