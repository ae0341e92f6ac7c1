//! The rules that are in force for a run that only observes its manifest.
//!
//! They are those of a manifest that grants all that the host's ceiling allows. So observing gives a user nothing that
//! they could not have written into a manifest, and the floor and the guards hold as they always do.

use std::path::Path;

use agsh_common::net::flag::{CONNECT, LISTEN};
use agsh_common::rights::Rights;
use agsh_patterns::address::Block;
use agsh_patterns::names::{HostName, NamePattern, NameRule};
use agsh_patterns::pattern::Pattern;
use agsh_patterns::ports::Ports;

use crate::model::ceiling::Ceiling;
use crate::model::effect::Effect;
use crate::model::rules::{Author, Kind, List, Rule};
use crate::model::sealed::SealedManifest;

/// The origin of each rule that observing adds.
pub const OBSERVING_ORIGIN: &str = "observing";

impl SealedManifest {
    /// Returns the rules that the kernel and the broker enforce. Unless the run observes, that is this manifest.
    #[must_use]
    pub fn in_force(&self) -> Self {
        let mut open = Self { observing: None, ..self.clone() };
        if self.observing.is_none() {
            return open;
        }
        open.programs.clear();
        open.switches.clear();
        // The proxy must still see the requests to which it adds a secret.
        open.lists
            .retain(|list| list.author != Author::Manifest || !list.kind.restricts() || list.kind == Kind::Proxied);
        let unbounded = Ceiling::new(String::new(), Vec::new(), Vec::new(), None);
        let ceiling = self.ceiling.as_ref().unwrap_or(&unbounded);
        let kinds = [Kind::Read, Kind::Write, Kind::Exec, Kind::Libraries, Kind::Unix];
        let added = kinds.into_iter().flat_map(|kind| on_paths(ceiling, kind));
        let added = added.chain(
            [(Kind::Connect, CONNECT), (Kind::Listen, LISTEN)]
                .into_iter()
                .flat_map(|(kind, action)| on_addresses(ceiling, kind, action)),
        );
        // Of several grants the last is cited, so the manifest's own come last.
        open.lists = added.chain(open.lists.iter().cloned()).collect::<Vec<_>>().into();
        open
    }

    /// Returns the ports of `name` that a run which observes can reach only through its lookup, since the ceiling
    /// allows them by name and not by address.
    pub fn ports_observed_by_name(&self, name: &HostName) -> Ports {
        let ceiling = self.ceiling.as_ref().filter(|_| self.observing.is_some());
        ceiling
            .map(|ceiling| self.in_force().ports_of(name).without(&ceiling.ports_of_every_name()))
            .unwrap_or_default()
    }
}

fn everything() -> Rule {
    Rule { origin: OBSERVING_ORIGIN.into(), text: "*".into(), ..Rule::default() }
}

fn as_grant(kind: Kind, of_ceiling: &List) -> List {
    List { kind, author: Author::Manifest, ..of_ceiling.clone() }
}

/// A grant gives several rights, such as reading along with writing. It can go only where the ceiling allows them all.
fn on_paths(ceiling: &Ceiling, kind: Kind) -> Vec<List> {
    let bounded = Effect::of(kind).granted & ceiling.bounded_rights();
    if bounded == Rights::NONE {
        let mut patterns = vec![Pattern::literal(Path::new("/"))];
        patterns.extend(Pattern::try_from("@*".to_owned()).ok().filter(|_| kind == Kind::Unix));
        return vec![List::new(kind, Author::Manifest, vec![Rule { patterns, ..everything() }])];
    }
    let allows_all = |list: &&List| Effect::of(list.kind).granted.contains(bounded);
    ceiling.lists.iter().filter(allows_all).map(|list| as_grant(kind, list)).collect()
}

fn on_addresses(ceiling: &Ceiling, kind: Kind, action: u32) -> Vec<List> {
    let mut lists: Vec<_> =
        ceiling.lists.iter().filter(|list| list.kind == kind).map(|list| as_grant(kind, list)).collect();
    let mut rule = everything();
    if !ceiling.bounded.contains(&kind) {
        rule.blocks.extend(Block::everything(action));
    }
    if kind == Kind::Connect
        && let Ok(pattern) = NamePattern::parse("**")
    {
        for (protocol, first, last) in ceiling.ports_of_every_name().iter() {
            rule.names.push(NameRule { pattern: pattern.clone(), range: (first, last), protocols: protocol });
        }
    }
    lists.push(List::new(kind, Author::Manifest, vec![rule]));
    lists
}
