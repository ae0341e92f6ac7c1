//! Verbs that read and add to a run's history. The history is the run's events in the log, so it lasts as long as the
//! log keeps them.

use std::collections::HashMap;
use std::sync::Arc;

use agsh_api::proto::event::Kind;
use agsh_api::proto::{self, CallEnded, CallStarted};
use agsh_api::verb_spec::Object;
use agsh_audit::{Error, Filter, Log};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::context::{Call, Context, Entry};
use crate::failure::Failure;
use crate::json::is_default;
use crate::verb::{Effect, Verb, entry};

const DEFAULT_CALLS: usize = 20;
/// Each call can have 64 KiB of arguments. Earlier calls are available through `before`.
const MAX_CALLS: usize = 200;
/// A report is a short note for people, and the log stores it in full.
const MAX_REPORT_BYTES: usize = 4 << 10;

pub(crate) fn entries() -> Vec<Entry> {
    vec![entry::<GetHistory>(), entry::<Report>()]
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct GetHistory {
    limit: Option<usize>,
    before: Option<u64>,
    #[serde(default)]
    steps: bool,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct History {
    calls: Vec<PastCall>,
    #[serde(skip_serializing_if = "is_default")]
    more: bool,
}

#[derive(Serialize, JsonSchema)]
struct PastCall {
    call_id: u64,
    time: String,
    verb: String,
    target: String,
    /// The arguments as the log stores them, after redaction.
    args: Object,
    outcome: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    error: String,
    #[serde(skip_serializing_if = "is_default")]
    parent_call_id: u64,
}

impl PastCall {
    fn new(time: i64, started: CallStarted, ended: Option<CallEnded>) -> Self {
        let CallStarted { call_id, verb, arguments, target, parent_call_id, .. } = started;
        let (outcome, error) = match ended {
            Some(ended) => (ended.outcome, ended.denial.map_or(ended.error, |denial| denial.message)),
            None => ("running".into(), String::new()),
        };
        let time = proto::rfc3339(time, 0);
        let args = serde_json::from_str(&arguments).unwrap_or_default();
        Self { call_id, time, verb, target, args, outcome, error, parent_call_id }
    }
}

impl Verb for GetHistory {
    const NAME: &str = "get_history";
    const DESCRIPTION: &str =
        "List the run's last calls, or those `before` a call_id. `steps` adds those made by pipelines.";
    const EFFECT: Effect = Effect::Reads;
    const LIST: Option<&str> = Some("calls");
    const ALLOWED_AT_LIMIT: bool = true;
    type Output = History;

    async fn call(self, call: &Call) -> Result<History, Failure> {
        let limit = self.limit.unwrap_or(DEFAULT_CALLS);
        if !(1..=MAX_CALLS).contains(&limit) {
            return Err(Failure::Error(format!("`limit` must be from 1 to {MAX_CALLS}")));
        }
        let log = call.services.log.clone();
        let run_id = call.record.id.to_string();
        let before = self.before.unwrap_or(u64::MAX).min(call.id);
        let is_selected = move |id, parent| id < before && (self.steps || parent == 0);
        // The blocking reader owns the lock, because it can outlive a cancelled call by one event.
        let history_lock = Arc::clone(&call.history).lock_owned().await;
        let cancel = CancellationToken::new();
        let _guard = cancel.clone().drop_guard();
        let read = move || {
            let _history_lock = history_lock;
            last_calls(&log, run_id, limit + 1, is_selected, &cancel)
        };
        let read = tokio::task::spawn_blocking(read).await;
        let failed = |error: &dyn std::error::Error| Failure::Error(error.to_string());
        let mut calls = read.map_err(|error| failed(&error))?.map_err(|error| failed(&error))?;
        let more = calls.len() > limit;
        calls.truncate(limit);
        calls.sort_by_key(|past| past.call_id);
        Ok(History { calls, more })
    }
}

/// Returns up to `count` of the run's calls, newest first. `is_selected` takes a call's id and its parent's id.
fn last_calls(
    log: &Log,
    run_id: String,
    count: usize,
    is_selected: impl Fn(u64, u64) -> bool,
    cancel: &CancellationToken,
) -> Result<Vec<PastCall>, Error> {
    let kinds = vec!["call_started".into(), "call_ended".into()];
    let mut calls = Vec::new();
    let mut ends = HashMap::new();
    log.visit_newest_first(&Filter { run_id: Some(run_id), kinds, ..Filter::default() }, u64::MAX, |event| {
        match event.kind {
            Some(Kind::CallEnded(ended)) if is_selected(ended.call_id, ended.parent_call_id) => {
                ends.insert(ended.call_id, ended);
            }
            Some(Kind::CallStarted(started)) if is_selected(started.call_id, started.parent_call_id) => {
                let ended = ends.remove(&started.call_id);
                calls.push(PastCall::new(event.time_unix_nano, started, ended));
            }
            _ => {}
        }
        calls.len() < count && !cancel.is_cancelled()
    })?;
    Ok(calls)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Report {
    text: String,
    #[expect(dead_code, reason = "the log takes it from the arguments")]
    kind: Option<Topic>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Topic {
    Step,
    Decision,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Reported {
    call_id: u64,
}

impl Verb for Report {
    const NAME: &str = "report";
    const DESCRIPTION: &str = "Put a step or decision in the log, for people to read.";
    const EFFECT: Effect = Effect::Adds;
    const LOGGED: &[&str] = &["kind"];
    const ALLOWED_AT_LIMIT: bool = true;
    type Output = Reported;

    /// Returns the report's text. The log stores a call's target, so the call's own events record the report.
    fn target(&self, _: &Context) -> String {
        if self.text.len() > MAX_REPORT_BYTES { String::new() } else { self.text.clone() }
    }

    async fn call(self, call: &Call) -> Result<Reported, Failure> {
        if self.text.trim().is_empty() || self.text.len() > MAX_REPORT_BYTES {
            return Err(Failure::Error(format!("a report must have some text, and {MAX_REPORT_BYTES} bytes at most")));
        }
        Ok(Reported { call_id: call.id })
    }
}
