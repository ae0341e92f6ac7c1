//! Finds the grants that a run had and never used.

use std::collections::BTreeSet;

use agsh_manifest::AccessQuery;
use agsh_policy::address::{parse_destination, parse_request};
use agsh_policy::decision::{kind_granting, quote};
use agsh_policy::{Author, Endpoint, HostName, Kind, List, Rule, Subject};

use crate::learn::learner::{Learner, has_rule};

impl Learner<'_> {
    /// Returns each unused grant as a manifest key and an entry. Grants from the roles that the new manifest extends
    /// are left out.
    pub(super) fn unused(&self) -> Vec<String> {
        let original = self.original();
        let mut unused = Vec::new();
        // agsh's built-in grant of the trust directory exists only in runs with a proxy, so the baseline lacks it.
        let is_in_baseline = |kind, rule: &Rule| {
            rule.text.ends_with("/door/trust")
                || rule.patterns.iter().any(|it| has_rule(self.baseline.sealed(), kind, it))
        };
        for list in original.lists.iter().filter(|list| list.kind.grants() && list.author != Author::Link) {
            for rule in list.rules.iter().filter(|rule| !is_in_baseline(list.kind, rule)) {
                if !self.trace.allowed.iter().any(|query| self.is_used_by(list, rule, query)) {
                    let entry =
                        rule.patterns.first().map_or_else(|| rule.text.clone(), |pattern| self.format_pattern(pattern));
                    unused.push(format!("{} {}", list.kind.key(), quote(&entry)));
                }
            }
        }
        let used: BTreeSet<_> = self.trace.allowed.iter().filter_map(|query| self.http_rule_of(query)).collect();
        let http = original.http.iter().enumerate().filter(|(index, _)| !used.contains(index));
        unused.extend(http.map(|(_, rule)| format!("net.http {}", quote(&rule.describe()))));
        let verbs: Vec<_> = original
            .verbs
            .iter()
            .filter(|verb| !self.trace.allowed.contains(&AccessQuery::Verb((*verb).clone())))
            .cloned()
            .collect();
        if !verbs.is_empty() {
            unused.push(format!("verbs {}", verbs.join(", ")));
        }
        unused
    }

    /// Returns whether `query` needed the right that `rule` grants. A read does not count as using a grant to write.
    fn is_used_by(&self, list: &List, rule: &Rule, query: &AccessQuery) -> bool {
        let covers = |subject: &Subject| {
            let mut found = rule.patterns.iter().map(|pattern| pattern.compare(subject));
            !list.carves_out(subject)
                && found.any(|found| if list.kind.is_exact() { found.exact } else { found.covered })
        };
        let names = |name: &HostName| rule.names.iter().any(|entry| entry.pattern.matches(name));
        let holds = |target, listen| {
            parse_request(target, listen).is_ok_and(|it| rule.blocks.iter().any(|block| block.contains(&it)))
        };
        match query {
            AccessQuery::Path(path, need) => {
                let is_its_right = match (list.kind, kind_granting(*need).0) {
                    (Kind::Private, _) | (Kind::Listing, Kind::Read) | (Kind::Exec, Kind::Libraries) => true,
                    (kind, needed) => kind == needed,
                };
                let is_for_private = rule
                    .patterns
                    .iter()
                    .any(|it| it.as_literal().is_some_and(|dir| self.original().private.contains(&dir)));
                is_its_right
                    && (!is_for_private || self.original().private_dir_of(path).is_some())
                    && covers(&Subject::path(path))
            }
            AccessQuery::Abstract(name) => covers(&Subject::Abstract(name.as_bytes())),
            AccessQuery::Connect(target) => match parse_destination(target) {
                Ok((_, Endpoint::Name(name), _)) => names(&name),
                _ => holds(target, false),
            },
            AccessQuery::Listen(target) => holds(target, true),
            AccessQuery::Lookup(name) => HostName::parse(name).is_ok_and(|name| names(&name)),
            AccessQuery::Verb(_) | AccessQuery::Request(..) | AccessQuery::Command(..) => false,
        }
    }
}
