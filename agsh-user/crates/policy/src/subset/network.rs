//! Checks that address, host name and HTTP rules allow no more than those of a parent or a ceiling.

use std::collections::BTreeSet;

use agsh_common::net::flag::UDP;
use agsh_patterns::address::{self, Block};
use agsh_patterns::names::{HostName, NamePattern};
use agsh_patterns::ports::{Ports, Range};

use crate::error::Error;
use crate::model::http::{HttpRule, Site};
use crate::model::rules::{self, Kind, List, Rule};
use crate::subset::search::Counterexample;

/// The most names that one comparison may try. Only many exceptions with wildcards in different positions come near it.
const MAX_WITNESSES: usize = 8192;

/// Returns a finite set of names that represents all names matching `pattern`. However `lists` treat a matching name,
/// they treat one of these no more permissively.
///
/// A name that fills each wildcard with a label that no rule mentions matches the fewest grants. So it is enough to try
/// that name at each length, within each combination of denies and carve-outs.
pub(crate) fn witnesses<'a>(
    pattern: &NamePattern,
    lists: impl Iterator<Item = &'a List> + Clone,
) -> Result<Vec<HostName>, Error> {
    let patterns = |rules: &'a [Rule]| rules.iter().flat_map(|rule| &rule.names).map(|name| &name.pattern);
    let all: Vec<&NamePattern> =
        lists.clone().flat_map(|list| patterns(&list.rules).chain(patterns(&list.carve_outs))).collect();
    let splitting = lists.flat_map(|list| {
        patterns(if list.kind.restricts() { &list.rules } else { &[] }).chain(patterns(&list.carve_outs))
    });
    let splitting: BTreeSet<&NamePattern> = splitting.collect();
    let known: BTreeSet<&str> = all.iter().copied().chain([pattern]).flat_map(NamePattern::labels).collect();
    let fresh = (0..=known.len())
        .map(|n| if n == 0 { "any".into() } else { format!("any{n}") })
        .find(|label: &String| !known.contains(label.as_str()));
    let fresh = fresh.unwrap_or_default();
    // In a longer name, each further label is matched only by `**`, which changes no result.
    let longest = 2 * all.iter().copied().chain([pattern]).map(|pattern| pattern.labels().count()).max().unwrap_or(0);

    let mut names = Vec::new();
    for length in 1..=longest {
        let mut shapes: BTreeSet<Vec<&str>> = pattern.at_length(length).into_iter().collect();
        for other in splitting.iter().filter_map(|other| other.at_length(length)) {
            let narrowed: Vec<_> = shapes.iter().filter_map(|shape| intersect(shape, &other)).collect();
            shapes.extend(narrowed);
            if names.len() + shapes.len() > MAX_WITNESSES {
                return Err(Error::TooComplex { what: "names to compare", limit: MAX_WITNESSES });
            }
        }
        for shape in shapes {
            // A name that is too long with this label may be valid with a shorter one, so fail instead of skipping it.
            let name = HostName::parse(&shape.join(".").replace('*', &fresh));
            names.push(name.map_err(|problem| Error::Invalid(format!("cannot compare {pattern}: {problem}")))?);
        }
    }
    Ok(names)
}

/// Returns the pattern for the names that match both patterns, which have the same length and no `**`.
fn intersect<'a>(one: &[&'a str], other: &[&'a str]) -> Option<Vec<&'a str>> {
    let label = |(&one, &other): (&&'a str, &&'a str)| match (one, other) {
        ("*", label) | (label, "*") => Some(label),
        _ => (one == other).then_some(one),
    };
    one.iter().zip(other).map(label).collect()
}

/// Finds a connection by name that `inner` allows and `outer` does not. Returns the granting rule and an example.
pub(crate) fn find_excess_name(
    inner: &[List],
    outer: &[List],
    outer_ports: impl Fn(&HostName) -> Ports,
) -> Result<Option<(String, String)>, Error> {
    for list in inner.iter().filter(|list| list.kind.grants()) {
        for (rule, own) in list.rules.iter().flat_map(|rule| rule.names.iter().map(move |own| (rule, own))) {
            for name in witnesses(&own.pattern, inner.iter().chain(outer))? {
                let excess = rules::open_ports(inner, &name).within(&own.ports()).without(&outer_ports(&name));
                if let Some((protocol, first, last)) = excess.iter().next() {
                    let scheme = if protocol == UDP { "udp://" } else { "" };
                    return Ok(Some((
                        rule.cite(list.kind),
                        format!("connect to {scheme}{name}:{}", first.max(1).min(last)),
                    )));
                }
            }
        }
    }
    Ok(None)
}

/// Finds a method for which no single rule of `outer` allows all that `inner` does. Only rules that pass `fits` count.
pub(crate) fn find_excess_method<'a>(
    inner: &'a HttpRule,
    outer: &[HttpRule],
    fits: impl Fn(&HttpRule) -> bool,
) -> Option<&'a str> {
    let within = |(first, last): &Range, (outer_first, outer_last): &Range| outer_first <= first && last <= outer_last;
    let covers_site = |outer: &HttpRule| match (&inner.site, &outer.site) {
        (Site::OfSecret, Site::OfSecret) => {
            inner.secret() == outer.secret() && (outer.only_at.is_none() || outer.only_at == inner.only_at)
        }
        (Site::Address(own, range), Site::Address(other, outer_range)) => own == other && within(range, outer_range),
        (Site::Names(own, range), Site::Names(other, outer_range)) => {
            within(range, outer_range) && own.is_localhost() == other.is_localhost() && covers_names(other, own)
        }
        _ => false,
    };
    let covers = |outer: &&HttpRule| {
        outer.secure == inner.secure
            && covers_site(outer)
            && outer.covers_paths_of(inner)
            && address::subtract(inner.networks.clone(), &outer.networks).is_some_and(|rest| rest.is_empty())
            && fits(outer)
    };
    let covering: Vec<_> = outer.iter().filter(covers).collect();
    inner
        .written
        .methods
        .iter()
        .map(String::as_str)
        .find(|method| !covering.iter().any(|outer| outer.allows_method(method)))
}

fn covers_names(outer: &NamePattern, inner: &NamePattern) -> bool {
    (1..=outer.labels().count() + inner.labels().count()).all(|length| {
        inner
            .at_length(length)
            .is_none_or(|own| outer.at_length(length).and_then(|other| intersect(&own, &other)) == Some(own))
    })
}

pub(crate) fn blocks(lists: &[List], wanted: fn(Kind) -> bool) -> Vec<Block> {
    lists.iter().filter(|list| wanted(list.kind)).flat_map(List::blocks).copied().collect()
}

pub(crate) fn subtract(blocks: Vec<Block>, holes: &[Block]) -> Result<Vec<Block>, Error> {
    address::subtract(blocks, holes).ok_or(Error::TooComplex { what: "address ranges", limit: address::MAX_PIECES })
}

/// Finds an address that `lists` grant and do not deny, and that is not in `open`.
pub(crate) fn find_excess_address(lists: &[List], mut open: Vec<Block>) -> Result<Option<Counterexample>, Error> {
    open.extend(blocks(lists, Kind::restricts));
    for list in lists.iter().filter(|list| list.kind.grants()) {
        for rule in &list.rules {
            if let Some(block) = subtract(rule.blocks.clone(), &open)?.first() {
                return Ok(Some(Counterexample {
                    rule: rule.cite(list.kind),
                    example: block.example(),
                    kind: list.kind,
                }));
            }
        }
    }
    Ok(None)
}
