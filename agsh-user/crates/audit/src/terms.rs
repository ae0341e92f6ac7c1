//! The terms under which the search index lists an event. Each is a hash, so a match must be checked against the event.

use agsh_api::proto::Event;

/// The most directories above a path under which it is listed.
const MAX_DEPTH: usize = 32;

pub(crate) type Term = i64;

/// FNV-1a. The index keeps the results, so this must not change without the index's format.
fn hash(parts: &[&[u8]]) -> Term {
    let bytes = parts.iter().flat_map(|part| part.iter().chain([&0]));
    bytes
        .fold(0xcbf2_9ce4_8422_2325_u64, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3))
        .cast_signed()
}

pub(crate) fn kind(name: &str) -> Term {
    hash(&[b"k", name.as_bytes()])
}

pub(crate) fn user(uid: u32) -> Term {
    hash(&[b"u", &uid.to_le_bytes()])
}

pub(crate) fn run(id: &str) -> Term {
    hash(&[b"r", id.as_bytes()])
}

pub(crate) fn label(key: &str, value: &str) -> Term {
    hash(&[b"l", key.as_bytes(), value.as_bytes()])
}

pub(crate) fn target(name: &str) -> Term {
    hash(&[b"t", name.as_bytes()])
}

pub(crate) fn denied() -> Term {
    hash(&[b"d"])
}

pub(crate) fn is_denial(event: &Event) -> bool {
    event.denial().or_else(|| event.kind.as_ref()?.would_deny()).is_some()
}

/// Returns the names by which a search finds `target`: itself, each path or URL above it, a file's own name, and a
/// host with and without its port.
pub(crate) fn of_target(target: &str) -> Vec<&str> {
    let mut names = vec![target];
    let start = if target.starts_with('/') { 0 } else { target.find("://").map_or(0, |at| at + "://".len()) };
    let above = target[start..].match_indices(['/', '?']).map(|(at, _)| &target[..start + at]);
    names.extend(above.take(MAX_DEPTH).map(|name| if name.is_empty() { "/" } else { name }));
    if target.starts_with('/') {
        names.extend(target.rsplit('/').next());
    } else if let Some(authority) = target[start..].split(['/', '?']).next() {
        names.push(authority);
        let host = authority.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
        names.push(host.map_or(authority, |(host, _)| host).trim_matches(['[', ']']));
    }
    names
}

/// A term can come twice.
pub(crate) fn of_event(event: &Event) -> impl Iterator<Item = Term> {
    let targets = event.kind.iter().filter_map(|kind| kind.target()).flat_map(of_target).map(target);
    [user(event.uid), run(&event.run_id)]
        .into_iter()
        .chain(event.kind.iter().map(|it| kind(it.name())))
        .chain(event.scope.iter().map(|(key, value)| label(key, value)))
        .chain(is_denial(event).then(denied))
        .chain(targets)
}
