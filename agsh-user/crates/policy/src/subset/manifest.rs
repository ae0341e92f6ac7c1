//! Checks that one manifest allows no more than another, and finds a counterexample if it does.

use std::collections::BTreeSet;

use agsh_base::text;
use agsh_common::rights::Rights;

use crate::compile::automaton::dfa::Dfa;
use crate::compile::automaton::nfa::Nfa;
use crate::compile::automaton::state_id::StateId;
use crate::error::Error;
use crate::model::http::HttpRule;
use crate::model::limits::Limit;
use crate::model::model_servers::Model;
use crate::model::programs::ProgramRule;
use crate::model::rules::{Kind, denies_at_least};
use crate::model::sealed::SealedManifest;
use crate::model::switches::Switch;
use crate::subset::network::{blocks, find_excess_address, find_excess_method, find_excess_name, subtract};
use crate::subset::search::{self, Counterexample, Walk};

/// Returns something that `inner` allows and `outer` does not, if there is any.
///
/// `inner` must have inherited the denies and private directories of `outer`. Some of those have effects that are not
/// compared here: on the addresses that names resolve to, and on files that are mounted at several paths.
pub fn find_counterexample(inner: &SealedManifest, outer: &SealedManifest) -> Result<Option<Counterexample>, Error> {
    let found = |rule, example, kind| Ok(Some(Counterexample { rule, example, kind }));
    if let Some(verb) = inner.verbs.iter().find(|verb| !outer.verbs.contains(verb)) {
        return found(cite_verb(verb), format!("calls of {verb}"), Kind::Exec);
    }
    if let Some((rule, example)) = find_excess_tool(inner, outer).or_else(|| find_missing_layer(inner, outer)) {
        return found(rule, example, Kind::Exec);
    }
    for limit in Limit::ALL {
        if let Some(most) = outer.limits.get(limit)
            && inner.limits.get(limit).is_none_or(|own| own > most)
        {
            return found(limit.key().into(), format!("{} above {}", limit.key(), limit.show(most)), Kind::Exec);
        }
    }
    for (key, what, own, most) in [
        ("messages.send", "to", &inner.messages_send, &outer.messages_send),
        ("messages.receive", "from", &inner.messages_receive, &outer.messages_receive),
    ] {
        if let Some(user) = own.iter().find(|user| !most.contains(user)) {
            return found(key.into(), format!("messages {what} {user}"), Kind::Exec);
        }
    }
    if let Some(path) = inner.kept.iter().find(|path| outer.private_dir_of(path).is_some()) {
        return found("the manifest".into(), format!("a view of the host's {}", text::from_os(path)), Kind::Read);
    }
    let held = outer.model.iter().flat_map(Model::describe).collect::<Vec<_>>();
    if let Some(server) = inner.model.iter().flat_map(Model::servers).find(|server| !held.contains(&server.describe()))
    {
        return found(server.rule.cite(), format!("the model {}", server.describe()), Kind::Proxied);
    }
    for rule in &inner.http {
        let has_its_secret = |other: &HttpRule| rule.secret().is_none() || rule.secret() == other.secret();
        if let Some(method) = find_excess_method(rule, &outer.http, has_its_secret) {
            let secret = rule.secret().map(|name| format!(" with the secret {name}")).unwrap_or_default();
            return found(rule.cite(), format!("{method} {}{secret}", rule.written.url), Kind::Proxied);
        }
    }
    if let Some((rule, example)) = find_excess_name(&inner.lists, &outer.lists, |name| outer.ports_of(name))? {
        return found(rule, example, Kind::Connect);
    }
    let open = subtract(blocks(&outer.lists, Kind::grants), &blocks(&outer.lists, Kind::restricts))?;
    if let Some(excess) = find_excess_address(&inner.lists, open)? {
        return Ok(Some(excess));
    }
    if let Some(excess) = find_excess_path(&inner.without_guards_on_changes(), &outer.without_guards_on_changes())? {
        return Ok(Some(excess));
    }
    let has_every_guard =
        outer.guards_on_changes().all(|list| inner.guards_on_changes().any(|held| denies_at_least(held, list)));
    if has_every_guard && inner.unguarded().next().is_none() {
        return Ok(None);
    }
    find_excess_path(&inner.only_guards_on_changes(inner), &outer.only_guards_on_changes(inner))
}

/// Finds a tool, or a value of its arguments, that only `inner` allows. Returns the rule and an example.
fn find_excess_tool(inner: &SealedManifest, outer: &SealedManifest) -> Option<(String, String)> {
    for (name, own) in &inner.servers {
        let found = |example| Some((format!("{}: servers.{name}", own.origin), example));
        let Some(most) = outer.servers.get(name) else { return found(format!("the server {name}")) };
        if let Some(verb) = own.verbs(name).into_iter().find(|verb| !outer.has_verb(verb)) {
            return found(format!("calls of {verb}"));
        }
        if let Some(tool) = own.read_only.iter().find(|tool| !most.read_only.contains(tool)) {
            return found(format!("{tool} at a lower autonomy"));
        }
        if let Some((key, _)) = most.arguments.iter().find(|bound| !own.arguments.contains(bound)) {
            return found(format!("other values of the argument {key}"));
        }
    }
    None
}

/// Finds a rule of `[[programs]]` or `[[after]]` that `inner` lacks. Returns the rule and an example.
fn find_missing_layer(inner: &SealedManifest, outer: &SealedManifest) -> Option<(String, String)> {
    let programs: Vec<_> = inner.programs.iter().map(ProgramRule::written).collect();
    let switches: Vec<_> = inner.switches.iter().map(Switch::written).collect();
    let program = outer.programs.iter().find(|rule| !programs.contains(&rule.written())).map(|rule| &rule.origin);
    let switch =
        outer.switches.iter().find(|switch| !switches.contains(&switch.written())).map(|switch| &switch.origin);
    Some(("the manifest".into(), format!("what the rule at {} takes away", program.or(switch)?)))
}

fn find_excess_path(inner: &SealedManifest, outer: &SealedManifest) -> Result<Option<Counterexample>, Error> {
    let automaton = |sealed| Dfa::new(Nfa::new(sealed, &[])?, b".");
    search::find(&mut ProductWalk([automaton(inner)?, automaton(outer)?]), inner)
}

pub fn cite_verb(verb: &str) -> String {
    format!("verbs \"{verb}\"")
}

/// The product of the inner and the outer automaton.
struct ProductWalk([Dfa; 2]);

impl Walk for ProductWalk {
    type State = [StateId; 2];

    fn roots(&self) -> [Self::State; 2] {
        [self.0.each_ref().map(|dfa| dfa.path_root), self.0.each_ref().map(|dfa| dfa.socket_root)]
    }

    fn samples(&self) -> Vec<u8> {
        let mut seen = BTreeSet::new();
        let all =
            self.0[0].samples().into_iter().chain(self.0[1].samples()).chain(1..=u8::MAX).filter(|&byte| byte != 0);
        all.filter(|&byte| seen.insert(self.0.each_ref().map(|dfa| dfa.class_of(byte)))).collect()
    }

    fn step(&mut self, [inner, outer]: Self::State, byte: u8) -> Result<Self::State, Error> {
        let inner = self.0[0].step(inner, byte)?;
        Ok(if self.0[0].may_grant(inner) == Rights::NONE {
            [Dfa::DEAD; 2]
        } else {
            [inner, self.0[1].step(outer, byte)?]
        })
    }

    /// The right to write a file includes the right to a vetted write. Writing in a private directory is always
    /// allowed, since it affects only the run itself.
    fn excess_rights(&self, [inner, outer]: Self::State) -> Rights {
        let inner = self.0[0].effect(inner);
        let outer = self.0[1].effect(outer);
        let allowed = outer.rights() | inner.allowed_by_ceiling;
        let allowed =
            if (outer.declared() | allowed).contains(Rights::WRITE) { allowed | Rights::VETTED } else { allowed };
        let excess = inner.rights().without(allowed);
        if excess.contains(Rights::VETTED) { excess | Rights::WRITE } else { excess }
    }
}
