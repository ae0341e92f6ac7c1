//! Evaluates HTTP requests against the rules of `[[net.http]]`.

use agsh_base::text;
use agsh_patterns::target::{Origin, Target};
use serde_json::json;

use crate::evaluate::decision::{Decision, NO_RULE, quote};
use crate::evaluate::evaluator::Evaluator;
use crate::model::http::{HttpRule, REPOSITORY};
use crate::model::limits::FULL_AUTONOMY;
use crate::model::sealed::SealedManifest;

impl Evaluator {
    /// Returns the rules that allow a request, or else its denial. `bound` returns the origins that a secret is bound
    /// to.
    pub fn decide_http(
        &self,
        method: &str,
        target: &Target,
        bound: &impl Fn(&str) -> Vec<Origin>,
    ) -> Result<Vec<&HttpRule>, Box<Decision>> {
        let sealed = self.sealed();
        let origin = &target.origin;
        self.check_host(origin)?;
        let at_origin: Vec<_> =
            sealed.http.iter().filter(|rule| rule.is_for(origin, bound) && !rule.written.methods.is_empty()).collect();
        let mut allowing: Vec<_> =
            at_origin.iter().copied().filter(|rule| rule.allows_method(method) && rule.allows_path(target)).collect();
        let within_ceiling =
            sealed.ceiling.as_ref().is_none_or(|ceiling| ceiling.allows_request(method, target, bound));
        let mut refusal = denial(sealed, method, target, &at_origin, within_ceiling);
        if sealed.limits.autonomy() < FULL_AUTONOMY
            && let Some(rule) = allowing.first()
        {
            let why = format!("it uses a secret, which takes autonomy = {FULL_AUTONOMY}");
            refusal = Decision::deny_request(
                method,
                target,
                rule.cite(),
                &format!("{why}. Raise the run's autonomy, or do without."),
            );
            allowing.retain(|rule| rule.secret().is_none());
        }
        allowing.retain(|rule| self.check_layers(rule, method, target).map_err(|lost| refusal = *lost).is_ok());
        if allowing.is_empty() {
            allowing.extend(self.any_request());
        }
        if allowing.is_empty() || !within_ceiling { Err(Box::new(refusal)) } else { Ok(allowing) }
    }

    /// Decides a request without access to the secret store, by assuming that every secret is bound to the request's
    /// origin.
    pub fn explain_http(&self, method: &str, target: &Target) -> Decision {
        let rules = match self.decide_http(method, target, &|_| vec![target.origin.clone()]) {
            Ok(rules) => rules,
            Err(refusal) => return *refusal,
        };
        let rule = rules.into_iter().max_by_key(|rule| rule.secret().is_some());
        let condition = match rule.and_then(HttpRule::secret) {
            Some(name) => format!(" That needs the secret `{name}` to be bound to {}.", target.origin),
            None => String::new(),
        };
        let mut decision = Decision::deny_request(method, target, rule.map(HttpRule::cite).unwrap_or_default(), "");
        decision.allowed = true;
        decision.message = text::printable(&format!("agsh allows {}: {}.{condition}", decision.target, decision.rule));
        decision
    }
}

fn denial(
    sealed: &SealedManifest,
    method: &str,
    target: &Target,
    at_origin: &[&HttpRule],
    within_ceiling: bool,
) -> Decision {
    /// The most allowed requests to list in a denial. A few are enough for a model to see what it can do instead.
    const MAX_LISTED: usize = 4;
    let (for_repositories, at_origin): (Vec<&HttpRule>, Vec<_>) =
        at_origin.iter().partition(|rule| rule.written.url.starts_with(REPOSITORY));
    let listed: Vec<_> = at_origin
        .iter()
        .take(MAX_LISTED)
        .map(|rule| {
            let reason = rule.written.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
            format!("{} {}{reason}", rule.written.methods.join(","), rule.written.url)
        })
        .collect();
    let others =
        if listed.is_empty() { String::new() } else { format!("There the run may only: {}. ", listed.join("; ")) };
    let url = target.as_rule();
    let secret = at_origin.iter().chain(&for_repositories).find_map(|rule| rule.secret());
    let with_secret = secret.map(|name| format!(", secret = \"{name}\"")).unwrap_or_default();
    let line = format!("net.http = [{{ url = {}, methods = [\"{method}\"]{with_secret} }}]", quote(&url));
    let can_ask = within_ceiling && (target.origin.secure || target.origin.host.is_loopback());
    let mut advice = match (can_ask, within_ceiling) {
        (true, _) => format!("To allow it, add {line} to the manifest and start a new run."),
        (false, true) => "Only loopback may be reached without TLS; use https://.".into(),
        (false, false) => "This host's ceiling lets no manifest grant it; ask the operator.".into(),
    };
    let repository = url.strip_suffix("/info/refs").filter(|repository| sealed.repository_at(repository).is_none());
    let is_another_repository = repository.is_some() && !for_repositories.is_empty();
    if is_another_repository && let Some(repository) = repository {
        advice = format!(
            "This is none of the workspace's own remotes. To allow it, start the run with --repository {repository}"
        );
    }
    let mut entry = json!({ "url": url, "methods": [method] });
    if let Some(name) = secret {
        entry["secret"] = name.into();
    }
    Decision {
        suggestion: can_ask.then_some(line),
        request: can_ask.then(|| json!({ "net": { "http": [entry] } })),
        finding: (can_ask && !is_another_repository)
            .then(|| Decision::deny_request(method, target, NO_RULE.into(), &others).message.trim_end().into()),
        ..Decision::deny_request(method, target, NO_RULE.into(), &format!("{others}{advice}"))
    }
}
