//! Characters that end a word, a value or a URL.

/// Stands between the words of a command while they are searched as one text.
pub(crate) const ARGUMENT_SEPARATOR: char = '\0';

pub(crate) const QUOTES: [char; 3] = ['"', '\'', '`'];
