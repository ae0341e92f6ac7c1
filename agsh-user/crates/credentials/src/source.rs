//! The kinds of text that are searched for credentials.

/// The kind of text that is searched. Each variant is redacted more aggressively than the one before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// A rule or a URL. `replay` and `learn` read these back, so as little as possible is redacted.
    Name,
    /// A message from agsh, which may quote text from a run.
    Message,
    /// A file's content, or another argument of a verb.
    Data,
    /// A command line, a prompt, or other text written by a person or an agent.
    Typed,
}
