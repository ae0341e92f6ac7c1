//! Finds credentials in text by their format and by the words that precede them. It runs in linear time.

use std::ops::Range;

use crate::delimiters::{ARGUMENT_SEPARATOR, QUOTES};
use crate::names::{self, is_credential_name};
use crate::placeholder::REDACTED;
pub use crate::placeholder::is_placeholder;
pub use crate::source::Source;
use crate::urls;

/// Words that come before the credential in an `Authorization` header.
const SCHEMES: [&str; 4] = ["basic ", "bearer ", "digest ", "token "];

/// Returns `text` with each credential replaced by [`REDACTED`].
pub fn redact(text: &str, source: Source) -> String {
    replace(text, find(text, source))
}

/// Redacts a command's arguments, including the ranges that `more` finds. The arguments are searched together, since a
/// flag's value may be the next argument.
pub fn redact_command(words: &[String], more: impl Fn(&str) -> Vec<Range<usize>>) -> Vec<String> {
    let line = words.join(ARGUMENT_SEPARATOR.encode_utf8(&mut [0]));
    let found = merge([find(&line, Source::Typed), more(&line)].concat());
    let mut hidden = Vec::new();
    let mut start = 0;
    for word in words {
        let end = start + word.len();
        let later = &found[found.partition_point(|range| range.end <= start)..];
        let within = later.iter().take_while(|range| range.start < end);
        hidden.push(replace(word, within.map(|it| it.start.max(start) - start..it.end.min(end) - start).collect()));
        start = end + 1;
    }
    hidden
}

/// Replaces each run of overlapping or adjacent `ranges` in `text` with one [`REDACTED`].
pub fn replace(text: &str, ranges: Vec<Range<usize>>) -> String {
    let mut hidden = String::new();
    let mut done = 0;
    for range in merge(ranges) {
        hidden.extend([&text[done..text.floor_char_boundary(range.start).max(done)], REDACTED]);
        done = text.ceil_char_boundary(range.end);
    }
    hidden + &text[done..]
}

fn merge(mut ranges: Vec<Range<usize>>) -> Vec<Range<usize>> {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|later, earlier| {
        let touches = later.start <= earlier.end;
        if touches {
            earlier.end = earlier.end.max(later.end);
        }
        touches
    });
    ranges
}

/// Returns the ranges of `text` that hold credentials. They may overlap.
pub fn find(text: &str, source: Source) -> Vec<Range<usize>> {
    let mut found = [urls::find(text, source), private_keys(text)].concat();
    let mut at = 0;
    let mut flags: &[&str] = &[];
    while let Some(start) = text[at..].find(is_in_word).map(|gap| at + gap) {
        if text[at..start].contains([';', '|', '&', '\n']) {
            flags = &[];
        }
        at = text[start..].find(|c| !is_in_word(c)).map_or(text.len(), |len| start + len);
        let word = Word { before: &text[..start], text: &text[start..at], after: &text[at..] };
        if names::is_token(word.text) || (source == Source::Typed && names::looks_random(word.text)) {
            found.push(start..at);
        }
        if source > Source::Name {
            flags = names::password_flags(word.text).unwrap_or(flags);
            if let Some(value) = word.value(source, flags) {
                let value = start + value.start..start + value.end;
                at = at.max(value.end);
                found.push(value);
            }
        }
    }
    found
}

fn is_in_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '-' | '.')
}

fn is_separator(c: char) -> bool {
    matches!(c, ' ' | '\t' | ARGUMENT_SEPARATOR)
}

/// Returns the range from each PEM private key's header to its footer, or to the end of the text if there is no footer.
fn private_keys(text: &str) -> Vec<Range<usize>> {
    const HEADER_END: &str = "PRIVATE KEY-----";
    let mut ends = text.match_indices(HEADER_END).map(|(at, _)| at + HEADER_END.len());
    std::iter::from_fn(|| {
        let start = ends.next()?;
        let end = ends.next().unwrap_or(text.len());
        Some(start..text[start..end].rfind("-----END").map_or(end, |len| start + len))
    })
    .collect()
}

/// A word that may introduce a credential, with all the text before and after it.
struct Word<'a> {
    before: &'a str,
    text: &'a str,
    after: &'a str,
}

/// Where an unquoted value ends.
#[derive(Clone, Copy)]
enum Extent {
    Word,
    /// At the end of the line or the argument.
    Line,
    /// At this closing quote, whose opening quote came before the value's name.
    Quote(char),
}

impl Word<'_> {
    /// Returns the range of the credential that this word introduces, relative to the word's start. `flags` are the
    /// password flags of the most recently named program.
    fn value(&self, source: Source, flags: &[&str]) -> Option<Range<usize>> {
        if let Some(flag) = flags.iter().find(|flag| flag.len() == 2 && self.text.starts_with(**flag))
            && (self.text.len() > 2 || !self.after.starts_with(is_separator))
        {
            let extent = if self.starts_argument() { Extent::Line } else { Extent::Word };
            if self.text.len() > flag.len() {
                return Some(flag.len()..self.text.len() + end_of(self.after, extent));
            }
            return value_in(self.after, extent).map(|value| flag.len() + value.start..flag.len() + value.end);
        }
        let (rest, extent) = self.after_flag(flags).or_else(|| self.after_name(source))?;
        let offset = self.text.len() + self.after.len() - rest.len();
        value_in(rest, extent).map(|value| offset + value.start..offset + value.end)
    }

    /// Whether this word starts an argument, other than the script of `sh -c`.
    fn starts_argument(&self) -> bool {
        self.before.strip_suffix(ARGUMENT_SEPARATOR).is_some_and(|earlier| {
            let last = earlier.rsplit(ARGUMENT_SEPARATOR).next().unwrap_or_default();
            !(last.starts_with('-') && !last.starts_with("--") && last.ends_with('c'))
        })
    }

    /// If this word is a flag whose value is or contains a credential, returns the text from the credential on.
    fn after_flag(&self, flags: &[&str]) -> Option<(&str, Extent)> {
        let rest = self.after.strip_prefix(|c| is_separator(c) || c == '=')?.trim_start_matches(' ');
        let is_argument =
            self.after.starts_with(ARGUMENT_SEPARATOR) || (self.after.starts_with('=') && self.starts_argument());
        let extent = if is_argument { Extent::Line } else { Extent::Word };
        let (quote, unquoted) = match rest.strip_prefix(QUOTES) {
            Some(unquoted) => (rest.chars().next(), unquoted),
            None => (None, rest),
        };
        let (name, tail) = unquoted.split_at(unquoted.find(|c| !is_in_word(c) && c != '@').unwrap_or(unquoted.len()));
        let after_colon =
            tail.strip_prefix(':').map(|value| (value.trim_start_matches(' '), quote.map_or(extent, Extent::Quote)));
        let is_flag = self.text.starts_with('-');
        match self.text {
            "-H" | "--header" | "--proxy-header" if !names::is_plain_header(name) => after_colon,
            // `docker run -u 1000:1000` names a user and a group.
            "-u" | "-U" | "--user" | "--proxy-user" if name.parse::<u32>().is_err() => match after_colon {
                // With an empty password, the user name is the API key.
                Some((password, extent)) if end_of(password, extent) == 0 => Some((unquoted, extent)),
                other => other,
            },
            _ if flags.contains(&self.text) || (is_flag && is_credential_name(self.text)) => {
                (self.after.starts_with('=') || !rest.starts_with('-')).then_some((rest, extent))
            }
            _ => None,
        }
    }

    /// If this word names a credential in an assignment, a header, JSON or a sentence, returns the text from the value
    /// on.
    fn after_name(&self, source: Source) -> Option<(&str, Extent)> {
        let spaced = self.after.strip_prefix(is_separator);
        let looks_secret =
            |rest: &&str| names::could_be_password(&rest[..rest.find(|c| !is_in_word(c)).unwrap_or(rest.len())]);
        if self.text.eq_ignore_ascii_case("bearer") {
            return Some((spaced.filter(looks_secret)?, Extent::Word));
        }
        if !is_credential_name(self.text) {
            return None;
        }
        let is_common = names::is_common_word(self.text, source);
        let unquoted = self.after.strip_prefix('\\').unwrap_or(self.after).strip_prefix(QUOTES);
        let rest = unquoted.unwrap_or(self.after).trim_start_matches(' ');
        let opening = self.before.chars().next_back().filter(|c| QUOTES.contains(c) && unquoted.is_none());
        let extent = opening.map_or(if self.starts_argument() { Extent::Line } else { Extent::Word }, Extent::Quote);
        if let Some(value) = rest.strip_prefix(['=', ':']) {
            let is_spaced = value.starts_with(' ');
            let is_other = value.starts_with(['=', ':']) || value.starts_with("//");
            let is_path = self.before.ends_with('/') && is_spaced;
            if is_other
                || is_path
                || (source == Source::Data && is_spaced && is_code(value))
                || (is_common && is_spaced && unquoted.is_none())
            {
                return None;
            }
            return Some(match rest.starts_with('=') {
                // `TOKEN= make` has an empty value. In `sh -c 'TOKEN=a make'`, the command after the value must stay
                // visible.
                true if is_spaced && self.after.starts_with('=') => return None,
                true if opening.is_some() => (value.trim_start_matches(' '), Extent::Word),
                false if opening.is_none() && self.text.eq_ignore_ascii_case("cookie") => (value, Extent::Line),
                _ => (value.trim_start_matches(' '), extent),
            });
        }
        if source < Source::Data {
            return None;
        }
        let spaced = spaced?;
        let extent = if self.after.starts_with(ARGUMENT_SEPARATOR) { Extent::Line } else { Extent::Word };
        match spaced.strip_prefix("is ").or(spaced.strip_prefix("is: ")) {
            Some(value) if names::is_password_name(self.text) || value.starts_with(QUOTES) => Some((value, extent)),
            Some(value) => looks_secret(&value).then_some((value, extent)),
            None => looks_secret(&spaced.trim_start_matches(QUOTES)).then_some((spaced, extent)),
        }
    }
}

/// Whether the assigned value at the start of `text` looks like source code: a call, an index or a parameter's type.
fn is_code(text: &str) -> bool {
    let after_name =
        text.trim_start_matches(' ').trim_start_matches(|c: char| c.is_ascii_alphabetic() || "_.&".contains(c));
    after_name.starts_with(['(', '[', '<', ',', ')']) || after_name.starts_with("::")
}

/// Returns the range of the value at the start of `text`, without its quotes or authentication scheme. Returns `None`
/// for a placeholder.
fn value_in(text: &str, extent: Extent) -> Option<Range<usize>> {
    let unescaped = text.strip_prefix('\\').unwrap_or(text);
    let opening = unescaped.chars().next().filter(|c| QUOTES.contains(c));
    let (mut rest, extent) = match (opening, extent) {
        (Some(quote), Extent::Quote(outer)) if quote == outer => return None,
        (Some(quote), _) => (&unescaped[1..], Extent::Quote(quote)),
        (None, _) => (text, extent),
    };
    if let Some(scheme) =
        SCHEMES.iter().find(|it| rest.get(..it.len()).is_some_and(|start| start.eq_ignore_ascii_case(it)))
    {
        rest = &rest[scheme.len()..];
    }
    let start = text.len() - rest.len();
    let is_escaped = opening.is_some() && unescaped.len() < text.len();
    match extent {
        _ if is_placeholder(rest) => None,
        Extent::Quote(_) if is_escaped => Some(start..start + end_of_escaped(rest)),
        _ => Some(start..start + end_of(rest, extent)),
    }
}

/// Returns the length of a value that ends at an escaped quote, as in JSON inside a quoted string.
fn end_of_escaped(text: &str) -> usize {
    let mut last = ' ';
    let end = text.find(|c| {
        let is_escaped_quote = last == '\\' && QUOTES.contains(&c);
        last = c;
        is_escaped_quote || c == ARGUMENT_SEPARATOR
    });
    end.map_or(text.len(), |end| text[..end].trim_end_matches('\\').len())
}

fn end_of(text: &str, extent: Extent) -> usize {
    let mut is_escaped = false;
    let is_end = |c: char| {
        let was_escaped = is_escaped;
        is_escaped = c == '\\' && !was_escaped;
        match extent {
            _ if matches!(c, '\n' | ARGUMENT_SEPARATOR) => true,
            _ if was_escaped => false,
            Extent::Word => c.is_whitespace() || QUOTES.contains(&c) || matches!(c, ';' | '|'),
            Extent::Line => false,
            Extent::Quote(quote) => c == quote,
        }
    };
    text.find(is_end).unwrap_or(text.len())
}
