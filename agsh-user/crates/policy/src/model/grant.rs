//! Rights that a live run asks for, and holds for a time.

use serde::{Deserialize, Serialize};

use crate::model::http::HttpRule;
use crate::model::names::{HostName, NameRule};
use crate::model::pattern::{Pattern, Subject};
use crate::model::rules::{Author, Kind, List, Rule};
use crate::model::sealed::SealedManifest;
use crate::model::{address, verbs};

/// Only grants, with variables filled in and links followed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestedRights {
    pub verbs: Vec<String>,
    pub http: Vec<HttpRule>,
    pub lists: Vec<List>,
    /// It was asked for, and is not a part of a manifest, where a deny beats it.
    pub(crate) may_override: bool,
}

/// Times are by `CLOCK_BOOTTIME`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// That of its request.
    pub id: String,
    pub wish: RequestedRights,
    pub since_nanos: u64,
    pub until_nanos: u64,
    /// It lasts only as long as the run's parent holds the same.
    pub from_parent: bool,
    /// It was ended before its time.
    pub revoked: bool,
}

impl Grant {
    pub fn holds_at(&self, nanos: u64) -> bool {
        (self.since_nanos..self.until_nanos).contains(&nanos)
    }
}

impl RequestedRights {
    /// The broker holds a run to its verbs and HTTP rules by itself.
    pub fn needs_the_kernel(&self) -> bool {
        !self.lists.is_empty()
    }
}

pub(crate) fn literal_name(rule: &NameRule) -> Option<HostName> {
    HostName::parse(&rule.pattern.to_string()).ok()
}

impl SealedManifest {
    /// What the run may do while it holds `requests`.
    #[must_use]
    pub fn widened<'a>(&self, requests: impl IntoIterator<Item = &'a RequestedRights>) -> Self {
        let mut sealed = self.clone();
        for requested in requests {
            sealed.widen(requested);
        }
        sealed
    }

    /// Returns the denies that gave way.
    pub(crate) fn widen(&mut self, requested: &RequestedRights) -> Vec<String> {
        self.verbs = verbs::names()
            .map(String::from)
            .filter(|verb| self.verbs.contains(verb) || requested.verbs.contains(verb))
            .collect();
        self.http.extend(requested.http.iter().cloned());
        let mut lifted = Vec::new();
        let overriding = requested.lists.iter().filter(|_| requested.may_override);
        for (kind, rule) in overriding.flat_map(|list| list.rules.iter().map(|rule| (list.kind, rule))) {
            for pattern in &rule.patterns {
                self.lift_path(kind, &Rule { patterns: vec![pattern.clone()], ..rule.clone() }, &mut lifted);
            }
            self.lift_addresses(rule, &mut lifted);
        }
        self.lists.extend(requested.lists.iter().cloned());
        lifted
    }

    /// A deny of the manifest's, or a guard, gives way to a grant that names a path inside it outright, and only for that
    /// grant's rights. So an approval of a directory never opens the `.env` within it.
    fn lift_path(&mut self, kind: Kind, wanted: &Rule, lifted: &mut Vec<String>) {
        // A grant of a private directory does not reach the host's files in it, so neither may this.
        let Some(path) =
            wanted.patterns.first().and_then(Pattern::as_literal).filter(|path| !self.private.contains(path))
        else {
            return;
        };
        let (subject, mut added) = (Subject::path(&path), Vec::new());
        let may_unguard = self.ceiling.as_ref().is_none_or(|ceiling| ceiling.allows_unguard(&subject));
        let gives_way = |list: &List| list.author == Author::Manifest || (list.author.is_guard() && may_unguard);
        for list in self.lists.iter_mut().filter(|list| gives_way(list) && !list.carves_out(&subject)) {
            let still_denied: &[Kind] = match (list.kind, kind) {
                (Kind::Deny, Kind::Read) => &[Kind::DenyWrite, Kind::ExecDeny, Kind::NetDeny],
                (Kind::Deny, Kind::Write) => &[Kind::ExecDeny, Kind::NetDeny],
                (Kind::Deny, Kind::Exec) => &[Kind::DenyWrite, Kind::NetDeny],
                (Kind::Deny, Kind::Unix) => &[Kind::DenyWrite, Kind::ExecDeny],
                (Kind::DenyWrite | Kind::RestoreOnly | Kind::NoRemove, Kind::Write)
                | (Kind::ExecDeny, Kind::Exec)
                | (Kind::NetDeny, Kind::Unix) => &[],
                _ => continue,
            };
            let mut rules = Vec::new();
            for rule in &mut list.rules {
                let patterns: Vec<_> =
                    rule.patterns.extract_if(.., |pattern| pattern.compare(&subject).covered).collect();
                rules.extend((!patterns.is_empty()).then(|| Rule { patterns, ..rule.clone() }));
            }
            let Some(first) = rules.first() else { continue };
            let rest = Rule { patterns: wanted.patterns.clone(), ..first.clone() };
            added.extend(still_denied.iter().map(|&kind| List::new(kind, list.author, vec![rest.clone()])));
            lifted.extend(rules.iter().map(|rule| explain(rule, list.kind)));
            added.push(List {
                rules,
                carve_outs: [&list.carve_outs[..], std::slice::from_ref(wanted)].concat(),
                ..list.clone()
            });
        }
        self.lists.extend(added);
    }

    /// The same for an address or a name that lies wholly inside a deny.
    fn lift_addresses(&mut self, wanted: &Rule, lifted: &mut Vec<String>) {
        for list in self.lists.iter_mut().filter(|list| (list.kind, list.author) == (Kind::NetDeny, Author::Manifest)) {
            for rule in &mut list.rules {
                let is_inside = |block: &&address::Block| {
                    address::subtract(vec![**block], &rule.blocks).is_some_and(|rest| rest.is_empty())
                };
                let holes: Vec<_> = wanted.blocks.iter().filter(is_inside).collect();
                let denies = |name: &&NameRule| {
                    literal_name(name).is_some_and(|literal| {
                        rule.names
                            .iter()
                            .any(|own| own.pattern.matches(&literal) && name.ports().without(&own.ports()).is_empty())
                    })
                };
                let names: Vec<_> = wanted.names.iter().filter(denies).cloned().collect();
                if let Some(rest) = address::subtract(rule.blocks.clone(), holes.iter().copied())
                    .filter(|_| !holes.is_empty() || !names.is_empty())
                {
                    rule.blocks = rest;
                    list.carve_outs.push(Rule { names, blocks: Vec::new(), patterns: Vec::new(), ..wanted.clone() });
                    lifted.push(explain(rule, Kind::NetDeny));
                }
            }
        }
    }
}

fn explain(deny: &Rule, kind: Kind) -> String {
    format!("{}{}", deny.cite(kind), deny.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default())
}
