//! Shapes a result for a model, and keeps the whole of it under a handle.

pub(crate) mod cut;
pub(crate) mod page;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use agsh_api::result_limit::ResultLimit;
use agsh_api::verb_spec::Object;
use agsh_base::sync::lock;
use serde_json::{Value, json};

use crate::context::Context;
use crate::failure::Failure;
use crate::results::cut::{size, weight};
use crate::schema;
use crate::verb::{Answer, Entry, Hint, entry};

/// What the broker keeps for one run. The results that were used longest ago go first.
const MAX_KEPT_RESULTS: usize = 64;
const MAX_KEPT_BYTES: usize = 32 << 20;
const HANDLE_PREFIX: &str = "result:";
/// What `handle` and the name `suggested_next` add to a result.
const HANDLE_BYTES: usize = 64;

pub(crate) fn entries() -> Vec<Entry> {
    vec![entry::<page::GetResult>()]
}

/// Call ids go on after a restart, so a handle never comes to mean another result.
pub(crate) fn handle(call_id: u64) -> String {
    format!("{HANDLE_PREFIX}{call_id}")
}

pub(crate) fn is_handle(text: &str) -> bool {
    text.strip_prefix(HANDLE_PREFIX).is_some_and(|id| !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_digit()))
}

pub struct Kept {
    handle: String,
    whole: Value,
    bytes: usize,
    /// What `get_result` gives unasked: the list, or else the first field that was cut.
    main_field: String,
}

impl Kept {
    fn field(&self, field: &str) -> Option<&Value> {
        if field.is_empty() { Some(&self.whole) } else { self.whole.pointer(&format!("/{field}")) }
    }

    pub fn list(&self) -> Option<&Vec<Value>> {
        self.field(&self.main_field)?.as_array()
    }
}

#[derive(Default)]
pub struct Results(Mutex<VecDeque<Arc<Kept>>>);

impl Results {
    fn keep(&self, new: Kept) {
        let mut kept = lock(&self.0);
        while kept.len() >= MAX_KEPT_RESULTS
            || (!kept.is_empty() && kept.iter().map(|one| one.bytes).sum::<usize>() + new.bytes > MAX_KEPT_BYTES)
        {
            kept.pop_front();
        }
        kept.push_back(Arc::new(new));
    }

    pub fn get(&self, handle: &str) -> Result<Arc<Kept>, Failure> {
        let mut kept = lock(&self.0);
        let found = kept.iter().position(|one| one.handle == handle).and_then(|index| kept.remove(index));
        let found = found.ok_or_else(|| {
            Failure::Error(format!(
                "no result has the handle {handle}. A run keeps its last {MAX_KEPT_RESULTS}, up to {} MiB, until agsh's \
                 services restart; repeat the call that gave it",
                MAX_KEPT_BYTES >> 20
            ))
        })?;
        kept.push_back(Arc::clone(&found));
        Ok(found)
    }
}

/// What the client gets of the call `call_id`: as much as fits, a handle for a list or for the rest, and hints.
pub fn enrich(context: &Context, call_id: u64, answer: Answer, limit: ResultLimit) -> Object {
    let Answer { fields, list, mut hints, .. } = answer;
    let list = list.filter(|list| fields.get(*list).and_then(Value::as_array).is_some_and(|items| !items.is_empty()));
    hints.retain(|hint| is_held(context, hint));
    let hints = &hints[..cut::leading(hints.iter(), limit.bytes() / 4)];
    let (whole, handle) = (Value::Object(fields), handle(call_id));
    let room = limit.bytes() - size(hints) - HANDLE_BYTES;
    // Most results are neither cut nor kept, and need no copy.
    if list.is_none() && cut::fits(&whole, room) {
        return with_hints(crate::json::object(whole), hints.iter());
    }
    let (mut shown, cuts) = cut::fit_with_cuts(&whole, room);
    let rest = cuts.first().map(|first| Hint {
        tool: "get_result",
        args: json!({ "handle": handle, "field": first.field, "offset": first.next_offset }),
        why: "the rest",
    });
    if !cuts.is_empty() {
        shown.insert("cut".into(), json!(cuts));
    }
    if let Some(main_field) = list.map(Into::into).or_else(|| Some(cuts.first()?.field.clone())) {
        shown.insert("handle".into(), handle.clone().into());
        context.results.keep(Kept { handle, bytes: weight(&whole), whole, main_field });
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

/// Whether the run holds the hint's verb, and those of its steps.
fn is_held(context: &Context, hint: &Hint) -> bool {
    let steps = hint.args["pipeline"].as_array().into_iter().flatten();
    let inner = steps.filter_map(|step| step.get("subtool").unwrap_or(&step["tool"]).as_str());
    inner.filter(|tool| *tool != "filter").chain([hint.tool]).all(|verb| context.authorize(verb).is_ok())
}

/// What a value has to offer, for an error about what it lacks.
pub(crate) fn outline(value: &Value) -> String {
    const MAX_FIELDS: usize = 40;
    match value.as_object() {
        Some(fields) if fields.is_empty() => "no fields".into(),
        Some(fields) => {
            format!("the fields {}", fields.keys().take(MAX_FIELDS).cloned().collect::<Vec<_>>().join(", "))
        }
        None => format!("the type {}", schema::type_of(value)),
    }
}
