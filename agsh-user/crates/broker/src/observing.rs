//! Says in the events of a run that observes what its manifest would have denied.

use agsh_api::proto::Denial;
use agsh_api::proto::event::Kind;
use agsh_policy::{Decision, Evaluator, HostName, Target};
use agsh_verbs::Refusal;

/// Returns `None` if `decision` allows the action, or denies it quietly.
pub(crate) fn would_deny(action: &str, decision: Decision) -> Option<Box<Denial>> {
    if decision.allowed || decision.quiet {
        return None;
    }
    Some(spared(Refusal::by_rule(action, decision)))
}

pub(crate) fn spared(refusal: Refusal) -> Box<Denial> {
    let denial = Denial::from(refusal);
    Box::new(Denial { message: denial.message.replacen("agsh denied", "agsh would deny", 1), ..denial })
}

/// Completes the event of a lookup or a request that the rules in force have allowed. `manifest` is the observed one.
pub(crate) fn mark_egress(kind: &mut Kind, manifest: &Evaluator) {
    match kind {
        Kind::NameLookup(lookup) if lookup.denial.is_none() && lookup.rule.contains("net.connect") => {
            let decision = HostName::parse(&lookup.name).map(|name| manifest.decide_lookup(&name));
            lookup.would_deny = decision.ok().and_then(|decision| would_deny("resolve", decision));
        }
        Kind::HttpRequest(request) if request.rule.starts_with(agsh_policy::OBSERVING_ORIGIN) => {
            let Ok(target) = Target::parse(&request.url) else { return };
            let decision = manifest.decide_http(&request.method, &target, &|_| Vec::new()).err();
            request.would_deny = decision.and_then(|decision| would_deny("request", *decision));
        }
        _ => {}
    }
}
