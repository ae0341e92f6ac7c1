//! Prepares a result for the client: truncates it, caches the complete result, and adds hints.

use agsh_api::result_limit::ResultLimit;
use agsh_api::verb_spec::Object;
use serde_json::{Value, json};

use crate::answer::{Answer, Hint};
use crate::context::Context;
use crate::json::object;
use crate::results::cut::{self, memory_size, size};
use crate::results::store::{CachedResult, handle};

/// The bytes reserved for the `handle` field and the key `suggested_next`.
const HANDLE_BYTES: usize = 64;

/// Builds the result that the client receives for the call `call_id`: as much of `answer` as fits in `limit`, a handle
/// if it has a list or was truncated, and hints.
pub fn enrich(context: &Context, call_id: u64, answer: Answer, limit: ResultLimit) -> Object {
    let Answer { fields, list, mut hints, .. } = answer;
    let list = list.filter(|list| fields.get(list).and_then(Value::as_array).is_some_and(|items| !items.is_empty()));
    hints.retain(|hint| is_held(context, hint));
    let hints = &hints[..cut::count_fitting(hints.iter(), limit.bytes() / 4)];
    let whole = Value::Object(fields);
    let handle = handle(call_id);
    let budget = limit.bytes() - size(hints) - HANDLE_BYTES;
    // Most results are neither truncated nor cached, and need no copy.
    if list.is_none() && cut::fits(&whole, budget) {
        return with_hints(object(whole), hints.iter());
    }
    let (mut shown, cuts) = cut::fit_with_cuts(&whole, budget);
    let rest = cuts.first().map(|first| Hint {
        tool: "get_result",
        args: json!({ "handle": handle, "field": first.field, "offset": first.next_offset }),
        why: "the rest",
    });
    if !cuts.is_empty() {
        shown.insert("cut".into(), json!(cuts));
    }
    if let Some(main_field) = list.or_else(|| Some(cuts.first()?.field.clone())) {
        shown.insert("handle".into(), handle.clone().into());
        context.results.insert(CachedResult { handle, bytes: memory_size(&whole), whole, main_field });
    }
    with_hints(shown, rest.iter().filter(|hint| is_held(context, hint)).chain(hints))
}

fn with_hints<'a>(mut shown: Object, hints: impl Iterator<Item = &'a Hint>) -> Object {
    let hints: Vec<_> = hints.collect();
    if !hints.is_empty() {
        shown.insert("suggested_next".into(), json!(hints));
    }
    shown
}

/// Returns whether the run holds the hint's verb and, for a pipeline, the verbs of all its steps.
fn is_held(context: &Context, hint: &Hint) -> bool {
    let steps = hint.args["pipeline"].as_array().into_iter().flatten();
    let inner = steps.filter_map(|step| step.get("subtool").unwrap_or(&step["tool"]).as_str());
    inner.filter(|tool| *tool != "filter").chain([hint.tool]).all(|verb| context.authorize(verb).is_ok())
}
