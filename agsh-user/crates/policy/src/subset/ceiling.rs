//! Checks that a manifest allows nothing beyond the host's ceiling.

use agsh_common::rights::Rights;
use agsh_patterns::address::{self, Block};
use agsh_patterns::pattern::{Pattern, Subject};
use agsh_patterns::ports::EVERY_PORT;

use crate::compile::automaton::dfa::Dfa;
use crate::compile::automaton::nfa::Nfa;
use crate::compile::automaton::state_id::StateId;
use crate::error::Error;
use crate::model::ceiling::Ceiling;
use crate::model::http::Site;
use crate::model::rules::{Author, Kind, List};
use crate::model::sealed::SealedManifest;
use crate::subset::network::{find_excess_address, find_excess_method, find_excess_name};
use crate::subset::search::{self, Counterexample, Walk};

impl Ceiling {
    /// Checks `unguard`. Each pattern must equal one of the ceiling's, or have a literal prefix that one of those
    /// covers.
    fn check_unguard(&self, sealed: &SealedManifest) -> Result<(), Error> {
        let is_allowed = |pattern: &Pattern| {
            !self.bounded.contains(&Kind::Unguard)
                || self.unguardable().any(|own| own == pattern)
                || pattern.split().is_some_and(|(start, _)| self.allows_unguard(&Subject::path(&start)))
        };
        for rule in sealed.lists.iter().filter(|list| list.kind == Kind::Unguard).flat_map(|list| &list.rules) {
            if let Some(pattern) = rule.patterns.iter().find(|pattern| !is_allowed(pattern)) {
                let example = format!("what the guards keep from a run at {pattern}");
                return Err(self.refuse(rule.cite(Kind::Unguard), example, Kind::Unguard));
            }
        }
        Ok(())
    }

    /// Checks the HTTP rules. The origins of a secret are not known yet, so for a rule that uses them only its
    /// `addresses` are checked here, and each request is checked when it is sent.
    fn check_http(&self, sealed: &SealedManifest) -> Result<(), Error> {
        for rule in sealed.requests() {
            let Some(outer) = &self.http else {
                let mut reach = rule.direct_connection_deny().unwrap_or_default();
                let range = reach.names.first().map_or(EVERY_PORT, |names| names.range);
                reach.blocks.extend(rule.networks.iter().map(|network| network.on(range)));
                self.check_network(&[List::new(Kind::Connect, Author::Manifest, vec![reach])]).map_err(|error| {
                    match error {
                        Error::AboveCeiling { example, ceiling, .. } => {
                            Error::AboveCeiling { rule: rule.cite(), example, ceiling }
                        }
                        other => other,
                    }
                })?;
                continue;
            };
            let allowed_by_ceiling = |network: &Block| {
                outer
                    .iter()
                    .any(|outer| address::subtract(vec![*network], &outer.networks).is_some_and(|rest| rest.is_empty()))
            };
            let excess = match rule.site {
                Site::OfSecret => (!rule.networks.iter().all(allowed_by_ceiling)).then_some("requests to"),
                _ => find_excess_method(rule, outer, |_| true),
            };
            if let Some(method) = excess {
                return Err(self.refuse(rule.cite(), format!("{method} {}", rule.written.url), Kind::Proxied));
            }
        }
        Ok(())
    }

    /// Refuses `sealed` if, after its denies, it allows anything that the ceiling does not.
    pub fn check(&self, sealed: &SealedManifest) -> Result<(), Error> {
        self.check_network(&sealed.lists)?;
        self.check_http(sealed)?;
        self.check_unguard(sealed)?;
        let mut walk = CeilingWalk {
            dfa: Dfa::new(Nfa::new(&sealed.without_guards_on_changes(), &self.lists)?, b".")?,
            bounded: self.bounded_rights(),
        };
        match search::find(&mut walk, sealed)? {
            Some(Counterexample { rule, example, kind }) => Err(self.refuse(rule, example, kind)),
            None => Ok(()),
        }
    }

    fn check_network(&self, lists: &[List]) -> Result<(), Error> {
        if let Some((rule, example)) = find_excess_name(lists, &self.lists, |name| self.ports_of(name))? {
            return Err(self.refuse(rule, example, Kind::Connect));
        }
        match find_excess_address(lists, self.blocks())? {
            Some(Counterexample { rule, example, kind }) => Err(self.refuse(rule, example, kind)),
            None => Ok(()),
        }
    }

    fn refuse(&self, rule: String, example: String, kind: Kind) -> Error {
        Error::AboveCeiling { rule, example, ceiling: format!("ceiling.{} in {}", kind.key(), self.file) }
    }
}

/// Searches one automaton that contains both the manifest's rules and the ceiling's.
struct CeilingWalk {
    dfa: Dfa,
    bounded: Rights,
}

impl Walk for CeilingWalk {
    type State = StateId;

    fn roots(&self) -> [StateId; 2] {
        [self.dfa.path_root, self.dfa.socket_root]
    }

    fn samples(&self) -> Vec<u8> {
        self.dfa.samples()
    }

    fn step(&mut self, state: StateId, byte: u8) -> Result<StateId, Error> {
        let next = self.dfa.step(state, byte)?;
        self.dfa.narrow(next, self.dfa.may_grant(next) & self.bounded)
    }

    fn excess_rights(&self, state: StateId) -> Rights {
        let effect = self.dfa.effect(state);
        effect.declared().without(effect.allowed_by_ceiling) & self.bounded
    }
}
