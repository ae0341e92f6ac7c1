//! Characters that end a word, a value or a URL.

/// Joins a command's arguments, so that they can be searched as one text.
pub(crate) const ARGUMENT_SEPARATOR: char = '\0';

pub(crate) const QUOTES: [char; 3] = ['"', '\'', '`'];
