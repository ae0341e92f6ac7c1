//! The parts of a URL that can hold a credential: its user and password, its query, and a webhook's path.

use std::ops::Range;

use crate::delimiters::{ARGUMENT_SEPARATOR, QUOTES};
use crate::names::is_credential_name;
use crate::placeholder::is_placeholder;
use crate::source::Source;

/// The URL prefixes of services that take an API key in the path.
const KEYED_PATHS: [&str; 5] = [
    "api.telegram.org/bot",
    "discord.com/api/webhooks/",
    "hooks.slack.com/services/",
    "hooks.slack.com/triggers/",
    "hooks.zapier.com/hooks/",
];

pub(crate) fn find(text: &str, source: Source) -> Vec<Range<usize>> {
    let mut found = Vec::new();
    let mut starts = text.match_indices("://").map(|(at, _)| at).peekable();
    while let Some(at) = starts.next() {
        let start = at + "://".len();
        let url = &text[start..starts.peek().copied().unwrap_or(text.len())];
        let url = &url[..url.find(is_past_url).unwrap_or(url.len())];
        let parts =
            user(url, text[..at].ends_with("ssh")).into_iter().chain(key_in_path(url)).chain(query(url, source));
        let parts = parts.filter(|part| !is_placeholder(&url[part.clone()]));
        found.extend(parts.map(|part| start + part.start..start + part.end));
    }
    found
}

fn is_past_url(c: char) -> bool {
    c.is_whitespace() || c == ARGUMENT_SEPARATOR || QUOTES.contains(&c)
}

/// Returns the range of a URL's user name and password. Both are redacted, since either can be a token. An SSH user
/// name is never a token, so it is kept if there is no password.
fn user(url: &str, is_ssh: bool) -> Option<Range<usize>> {
    let authority = &url[..url.find(['/', '?', '#']).unwrap_or(url.len())];
    if let Some(end) = authority.rfind('@') {
        return match authority[..end].split_once(':') {
            None if is_ssh => None,
            Some((_, password)) if is_placeholder(password) => None,
            _ => Some(0..end),
        };
    }
    // If the text after the colon is not a port, it is the start of a password that contains `/`.
    let (_, port) = authority.rsplit_once(':')?;
    let is_port = port.bytes().all(|byte| byte.is_ascii_digit()) || is_placeholder(port);
    if is_port || authority.starts_with('[') {
        return None;
    }
    url.rfind('@').map(|end| 0..end)
}

fn key_in_path(url: &str) -> Option<Range<usize>> {
    let start = KEYED_PATHS.iter().find(|start| url.starts_with(**start))?;
    // Telegram's key is one path segment, and is followed by the method's name.
    let ends: &[char] = if start.ends_with('/') { &['?'] } else { &['?', '/'] };
    Some(start.len()..url[start.len()..].find(ends).map_or(url.len(), |len| start.len() + len))
}

/// Returns the ranges of the query's values. A rule must still match after redaction, so for [`Source::Name`] only
/// parameters that are named like credentials count.
fn query(url: &str, source: Source) -> Vec<Range<usize>> {
    let Some(mark) = url.find('?') else { return Vec::new() };
    let mut values = Vec::new();
    let mut start = mark + 1;
    for parameter in url[start..].split('&') {
        if let Some((name, _)) = parameter.split_once('=')
            && (source > Source::Name || is_credential_name(name))
        {
            values.push(start + name.len() + 1..start + parameter.len());
        }
        start += parameter.len() + 1;
    }
    values
}
