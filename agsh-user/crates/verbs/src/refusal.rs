//! The description of a denial that an agent receives.

use agsh_api::proto;
use agsh_api::rules::{BUILT_IN, NOT_LOOKED_UP};
use agsh_policy::{Decision, NO_RULE, split_tool_verb};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

pub(crate) const REQUEST_VERB: &str = "request_capability";
/// The limit on the `reason` of a capability request.
pub const MAX_REASON_BYTES: usize = 1024;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Refusal {
    pub operation: String,
    pub action: String,
    pub target: String,
    pub rule: String,
    pub message: String,
    /// The manifest line that would allow the operation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub suggestion: Option<String>,
    /// The `request_capability` call that would request the missing right.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<Value>,
    /// The pipeline step that was refused, counting from 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<usize>,
    /// `message` without its advice. `with_advice` takes it to build a message with different advice.
    #[serde(skip)]
    pub finding: Option<String>,
    /// As in an event.
    #[serde(skip)]
    pub source: &'static str,
}

impl Refusal {
    pub fn by_rule(action: &str, decision: Decision) -> Self {
        let source = if decision.rule == BUILT_IN { "built_in" } else { decision.source() };
        let Decision { operation, target, rule, message, suggestion, request, finding, .. } = decision;
        let request = request.map(|manifest| request_for(&manifest, operation, &target));
        Self {
            operation: operation.into(),
            action: action.into(),
            target,
            rule,
            message,
            suggestion,
            request,
            step: None,
            finding,
            source,
        }
    }

    /// Creates a refusal that no manifest line would lift. `why` tells the agent what to do instead.
    pub fn ungrantable(operation: &str, action: &str, target: String, rule: &str, why: &str) -> Self {
        let message = format!("agsh denied {} of {target}: {why}", action.replace('_', " "));
        Self {
            operation: operation.into(),
            action: action.into(),
            target,
            rule: rule.into(),
            message,
            suggestion: None,
            request: None,
            step: None,
            finding: None,
            source: match rule {
                BUILT_IN => "built_in",
                NO_RULE => "no_grant",
                NOT_LOOKED_UP => "",
                _ => "manifest",
            },
        }
    }

    /// Creates the refusal of a child, or of a grant to a child, that exceeds its parent's rights. `why` is a sentence,
    /// with or without its full stop.
    pub fn exceeds_parent(action: &str, target: &str, why: &str) -> Self {
        Self::ungrantable(
            "spawn",
            action,
            target.into(),
            "a child lies inside its parent",
            &format!("{}.", why.trim_end_matches('.')),
        )
    }

    /// Creates the refusal of a call to a verb that the run does not hold. It suggests a request only if the verb
    /// `exists`.
    pub(crate) fn verb_not_held(verb: &str, exists: bool, held: &[String]) -> Self {
        let cause = if exists { "the run's manifest does not give it" } else { "there is no such verb" };
        let why = format!("{cause}. This run's verbs are: {}.", held.join(", "));
        let mut refusal = Self::ungrantable("call", "call", verb.into(), NO_RULE, &why);
        refusal.finding = Some(refusal.message.clone());
        if exists {
            refusal.suggestion = Some(match split_tool_verb(verb) {
                Some((server, tool)) => format!("servers.{server}.tools = [\"{tool}\"]"),
                None => format!("verbs = [\"{verb}\"]"),
            });
            refusal.request = Some(request_for(&json!({ "verbs": [verb] }), "call", verb));
        }
        refusal
    }
}

fn request_for(manifest: &Value, operation: &str, target: &str) -> Value {
    let mut reason = format!("{operation} {target}");
    reason.truncate(reason.floor_char_boundary(MAX_REASON_BYTES));
    json!({ "tool": REQUEST_VERB, "args": { "manifest": manifest, "reason": reason } })
}

impl From<Refusal> for proto::Denial {
    fn from(Refusal { operation, action, target, rule, message, suggestion, source, .. }: Refusal) -> Self {
        Self {
            operation,
            action,
            target,
            rule,
            message,
            suggestion: suggestion.unwrap_or_default(),
            source: source.into(),
        }
    }
}
