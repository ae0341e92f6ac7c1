//! Normalizes a run's verb calls by removing everything that would differ between two runs that did the same work.

use std::collections::BTreeMap;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{CallEnded, CallStarted};
use serde_json::{Map, Value};

use crate::history::{PORTABLE_HASH_FIELD, RunHistory};

/// The fields that hold the id of something that a run created, and so differ from run to run.
pub const ID_FIELDS: [&str; 7] = ["call_id", "handle", "id", "job_id", "pid", "run_id", "socket"];
/// The result fields that hold times, labels or manifest lines. A command's denials are compared as effects instead.
const VOLATILE_FIELDS: [&str; 7] =
    ["denials", "manifest_sha256", "modified", "not_enforced", "requests", "scope", "until"];

/// The number of hexadecimal digits that are shown of a digest.
pub(crate) const SHOWN_DIGITS: usize = 16;

/// The fields that hold the length of a text. If the text contains the workspace's path, they depend on its length.
const LENGTH_FIELDS: [&str; 3] = ["result.next_offset", "result.size", "result.written"];

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Call {
    pub verb: String,
    pub target: String,
    /// Each argument by name, with its value as JSON.
    pub arguments: BTreeMap<String, String>,
    /// How the call ended, under the key `outcome`, and each field of its result under `result.NAME`.
    pub outcome: BTreeMap<String, String>,
    pub seq: u64,
}

impl Call {
    /// Formats the call with the fields in which it differs from `other`. If there is no `other`, shows the arguments
    /// and how the call ended.
    pub(crate) fn describe(&self, other: Option<&Self>) -> String {
        let mut fields = Vec::new();
        for (own, others) in
            [(&self.arguments, other.map(|it| &it.arguments)), (&self.outcome, other.map(|it| &it.outcome))]
        {
            let is_shown = |(name, value): &(&String, &String)| match others {
                Some(others) => others.get(*name) != Some(value),
                None => !name.starts_with("result."),
            };
            fields.extend(own.iter().filter(is_shown).map(|(name, value)| format!("{name} = {value}")));
        }
        let name = format!("{} {}", self.verb, self.target);
        let name = name.trim_end();
        if fields.is_empty() { name.into() } else { format!("{name}: {}", fields.join(", ")) }
    }
}

/// Returns the run's calls depth first, each followed by its nested calls (steps). Consecutive steps with the same verb
/// run concurrently, so they are sorted to make their order deterministic.
pub(crate) fn in_order(history: &RunHistory) -> Vec<Call> {
    let ends = history
        .kinds()
        .filter_map(|(_, kind)| if let Kind::CallEnded(end) = kind { Some((end.call_id, end)) } else { None });
    let ends: BTreeMap<_, _> = ends.collect();
    // Maps the id of a parent call, or 0 for the top level, to its steps and their own ids.
    let mut steps: BTreeMap<u64, Vec<(Call, u64)>> = BTreeMap::new();
    for (seq, kind) in history.kinds() {
        if let Kind::CallStarted(start) = kind {
            let call = normalize(history, seq, start, ends.get(&start.call_id).copied());
            steps.entry(start.parent_call_id).or_default().push((call, start.call_id));
        }
    }
    for (_, steps) in steps.iter_mut().filter(|(parent, _)| **parent != 0) {
        steps.chunk_by_mut(|a, b| a.0.verb == b.0.verb).for_each(<[_]>::sort);
    }
    let mut take_steps = |parent| steps.remove(&parent).unwrap_or_default().into_iter().rev();
    let mut pending: Vec<_> = take_steps(0).collect();
    let mut calls = Vec::new();
    while let Some((call, id)) = pending.pop() {
        calls.push(call);
        pending.extend(take_steps(id));
    }
    calls
}

fn normalize(history: &RunHistory, seq: u64, start: &CallStarted, end: Option<&CallEnded>) -> Call {
    let object = |json: &str| serde_json::from_str::<Map<String, Value>>(json).unwrap_or_default();
    let fields = |prefix: &str, object: Map<String, Value>| -> BTreeMap<_, _> {
        let is_time = |name: &str, value: &Value| {
            matches!((start.verb.as_str(), name), ("get_history", "calls") | ("read_messages", "messages"))
                || (name == "created" && value.is_string())
        };
        let is_stable = |name: &str, value: &Value| {
            !value.is_null()
                && !ID_FIELDS.contains(&name)
                && (prefix.is_empty() || !(VOLATILE_FIELDS.contains(&name) || is_time(name, value)))
        };
        let steady = object.into_iter().filter(|(name, value)| is_stable(name, value));
        steady.map(|(name, value)| (format!("{prefix}{name}"), history.portable(&show(&value)))).collect()
    };
    // An object that is too large is logged as a single digest, which is compared as one field named `*`.
    let flat = |prefix, json: &str| {
        let mut parsed = object(json);
        if parsed.len() <= 3 && parsed.contains_key("sha256") && parsed.contains_key("bytes") {
            parsed = Map::from_iter([("*".into(), parsed.into())]);
        }
        fields(prefix, parsed)
    };
    let names_an_id =
        ID_FIELDS.iter().any(|name| object(&start.arguments).get(*name).is_some_and(|id| *id == *start.target));
    let mut outcome = end.map(|end| flat("result.", &end.result)).unwrap_or_default();
    if start.arguments.contains(PORTABLE_HASH_FIELD) || end.is_some_and(|end| end.result.contains(PORTABLE_HASH_FIELD))
    {
        outcome.retain(|name, _| !LENGTH_FIELDS.contains(&name.as_str()));
    }
    let ending = match end {
        None => "unfinished".into(),
        Some(CallEnded { denial: Some(denial), .. }) => format!("denied {} {}", denial.operation, denial.target),
        Some(end) => format!("{} {}", end.outcome, end.error),
    };
    outcome.insert("outcome".into(), history.portable(ending.trim_end()));
    let target = if names_an_id { String::new() } else { history.portable(&start.target) };
    Call { verb: start.verb.clone(), target, arguments: flat("", &start.arguments), outcome, seq }
}

/// Formats a logged value. A digest is shown as a prefix of its hash. The portable hash is preferred, which exists if
/// the text contained the workspace's path.
fn show(value: &Value) -> String {
    match value[PORTABLE_HASH_FIELD].as_str().or(value["sha256"].as_str()) {
        Some(hash) => format!("sha256:{}", hash.chars().take(SHOWN_DIGITS).collect::<String>()),
        None => value.to_string(),
    }
}
