//! Evaluates under layers: the rules of `[[programs]]` that hold for a process, and the switches that are thrown.

use agsh_base::text;
use agsh_common::layers::FIRST_SWITCH;
use agsh_patterns::target::Target;
use serde_json::json;

use crate::error::Error;
use crate::evaluate::decision::{Decision, layer_advice};
use crate::evaluate::evaluator::Evaluator;
use crate::model::grant::RequestedRights;
use crate::model::http::{HttpRule, Purpose};
use crate::model::layers::{Layer, takes};
use crate::model::loss::{NET, Restored, SECRETS};
use crate::model::programs::ProgramRule;
use crate::model::rules::{Author, Kind, List};
use crate::model::sealed::SealedManifest;
use crate::model::tool_servers::split_tool_verb;

/// For each switch of a run that is thrown, the event that threw it, as in `it read /a/b`.
pub type Causes = Vec<Option<String>>;

impl SealedManifest {
    fn restored_from(&self, layer: Layer) -> impl Iterator<Item = &Restored> {
        let bit = layer.switch_bit();
        self.restored.iter().filter(move |restored| restored.switches & bit != 0)
    }

    /// If `layer` takes `verb`, returns the entry of `drop` that does.
    fn verb_lost_by(&self, layer: Layer, verb: &str) -> Option<String> {
        let server = split_tool_verb(verb).and_then(|(name, _)| self.servers.get(name));
        let loss = layer.loss;
        match loss.verbs.iter().find(|pattern| pattern.matches(verb)) {
            _ if self.restored_from(layer).any(|restored| restored.verbs.iter().any(|it| it == verb)) => None,
            Some(pattern) => Some(pattern.to_string()),
            None if loss.net && verb == "send_message" => Some(NET.into()),
            None if loss.secrets && verb == "get_secret" => Some(SECRETS.into()),
            None => {
                let rule = server?.rule()?;
                request_lost_by(layer, rule, &Target::parse(&rule.written.url).ok()?).map(Into::into)
            }
        }
    }

    /// Returns those of the `thrown` switches that could keep a run from using `requested`.
    pub fn switches_against(&self, requested: &RequestedRights, thrown: u8) -> Result<u8, Error> {
        let mut against = 0;
        for layer in self.layers().filter(|layer| layer.switch_bit() & thrown != 0) {
            let lists = self.lists_of(layer)?;
            let is_taken = |grant: Kind| lists.iter().any(|list| takes(list.kind, grant));
            if requested.lists.iter().any(|grant| is_taken(grant.kind))
                || (!requested.http.is_empty() && is_taken(Kind::Connect))
                || requested.verbs.iter().any(|verb| self.verb_lost_by(layer, verb).is_some())
            {
                against |= layer.switch_bit();
            }
        }
        Ok(against)
    }
}

/// If `layer` takes the requests that `rule` allows, returns the word of `drop` that does.
fn request_lost_by(Layer { author, loss, .. }: Layer, rule: &HttpRule, target: &Target) -> Option<&'static str> {
    let is_spared = (rule.is_for_a_model() && author == Author::Switch)
        || (loss.keeps_registries && rule.written.purpose == Some(Purpose::Registry))
        || List::new(Kind::Connect, author, loss.exceptions.clone()).has_origin(&target.origin);
    match rule.secret() {
        _ if is_spared => None,
        _ if loss.net => Some(NET),
        Some(_) if loss.secrets => Some(SECRETS),
        _ => None,
    }
}

impl Evaluator {
    /// Returns the evaluator for a process that has the layers `programs`, in a run whose switches have these causes.
    pub fn narrowed(&self, programs: u8, causes: &[Option<String>]) -> Result<Self, Error> {
        let sealed = self.sealed();
        let with_reason = |text: String, reason: &Option<String>| match reason {
            Some(reason) => format!("{text}: {}", reason.trim_end_matches('.')),
            None => text,
        };
        let of_programs = ProgramRule::layers(&sealed.programs).filter(|(number, _)| programs >> number & 1 != 0);
        let mut active: Vec<_> = of_programs
            .map(|(number, rule)| (number, with_reason(format!("under {}", rule.subject()), &rule.reason)))
            .collect();
        for ((switch, cause), number) in sealed.switches.iter().zip(causes).zip(FIRST_SWITCH..) {
            active.extend(cause.as_ref().map(|cause| (number, with_reason(format!("since {cause}"), &switch.reason))));
        }
        let mut lists = Vec::new();
        for layer in sealed.layers() {
            let Some((_, reason)) = active.iter().find(|(number, _)| *number == layer.number) else { continue };
            for mut list in sealed.lists_of(layer)? {
                list.rules.iter_mut().for_each(|rule| rule.reason = Some(reason.clone()));
                lists.push(list);
            }
        }
        Ok(self.with_layers(lists, active))
    }

    fn active_layers(&self) -> impl Iterator<Item = (Layer<'_>, &str)> {
        self.active.iter().filter_map(|(number, reason)| {
            Some((self.sealed().layers().find(|layer| layer.number == *number)?, reason.as_str()))
        })
    }

    /// Checks that no layer takes a request that `rule` allows.
    pub fn check_layers(&self, rule: &HttpRule, method: &str, target: &Target) -> Result<(), Box<Decision>> {
        for (layer, reason) in self.active_layers() {
            let server = self.sealed().servers.iter().find(|(_, server)| server.rule() == Some(rule));
            let gives_back = |restored: &Restored| {
                let is_of_server = |verb: &String| split_tool_verb(verb).zip(server).is_some_and(|(a, b)| a.0 == b.0);
                restored.http.contains(rule) || restored.verbs.iter().any(is_of_server)
            };
            let Some(word) = request_lost_by(layer, rule, target) else { continue };
            if self.sealed().restored_from(layer).any(gives_back) {
                continue;
            }
            let mut entry = json!({ "url": target.as_rule(), "methods": [method] });
            if let Some(name) = rule.secret() {
                entry["secret"] = name.into();
            }
            let request = json!({ "net": { "http": [entry] } });
            return Err(Box::new(denial(layer, reason, word, "http", format!("{method} {target}"), request)));
        }
        Ok(())
    }

    /// Checks that no layer takes `verb`. `is_exposed` says which switches the sandbox cannot hold for this verb.
    pub fn check_verb(&self, verb: &str, is_exposed: impl Fn(usize) -> bool) -> Result<(), Box<Decision>> {
        for (layer, reason) in self.active_layers() {
            let is_restored = self.sealed().restored_from(layer).any(|it| it.verbs.iter().any(|own| own == verb));
            let is_exposed = !is_restored && layer.number.checked_sub(FIRST_SWITCH).is_some_and(&is_exposed);
            let exposed = is_exposed.then(|| format!("{verb}, which it cannot hold"));
            if let Some(word) = self.sealed().verb_lost_by(layer, verb).or(exposed) {
                return Err(Box::new(denial(layer, reason, &word, "call", verb.into(), json!({ "verbs": [verb] }))));
            }
        }
        Ok(())
    }
}

fn denial(
    layer: Layer,
    reason: &str,
    word: &str,
    operation: &'static str,
    target: String,
    request: serde_json::Value,
) -> Decision {
    let is_switch = layer.author == Author::Switch;
    let rule = format!("{}: {}.drop \"{word}\"", layer.origin, if is_switch { "after" } else { "programs" });
    let action = if operation == "call" { "call of " } else { "" };
    let finding = text::printable(&format!("agsh denied {action}{target}: {rule} ({reason})."));
    Decision {
        by_deny: true,
        reason: Some(reason.into()),
        message: format!("{finding} {}", layer_advice(layer.author)),
        request: is_switch.then_some(request),
        finding: is_switch.then_some(finding),
        ..Decision::new(false, operation, target, rule)
    }
}
