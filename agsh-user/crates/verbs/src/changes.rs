//! Verbs that list and undo a run's own changes to its workspace.
//!
//! The run's caller does the work, since only it can read the store. So the kernel does not check it, and each step is
//! checked here against the run's current rights.

use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_jobs::changes::{ChangedPath, LeftAlone, Request, Selection, UndoStep};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::context::{Call, ChangeLabel, Context, Entry};
use crate::failure::Failure;
use crate::verb::{Effect, Verb, entry};

pub(crate) fn entries() -> Vec<Entry> {
    vec![entry::<ListChanges>(), entry::<UndoChanges>()]
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ListChanges {}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Changes {
    changes: Vec<ChangedPath>,
}

fn may_read(context: &Context, path: &str) -> bool {
    context.evaluator().rights(&text::to_path(path)).contains(Rights::READ)
}

impl Verb for ListChanges {
    const NAME: &str = "list_changes";
    const DESCRIPTION: &str = "List what this run has changed in the workspace, with the calls that did it.";
    const EFFECT: Effect = Effect::Reads;
    const LOGGED: &[&str] = &["change", "calls"];
    const LIST: Option<&str> = Some("changes");
    type Output = Changes;

    async fn call(self, call: &Call) -> Result<Changes, Failure> {
        let mut changes = call.ask_recorder(Request::List { run: call.record.id.to_string() }).await?.changed;
        changes.retain(|change| may_read(call, &change.path) && change.from.iter().all(|from| may_read(call, from)));
        Ok(Changes { changes })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct UndoChanges {
    call: Option<String>,
    before: Option<String>,
    #[serde(default)]
    paths: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Undone {
    restored: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    left: Vec<LeftAlone>,
}

fn is_allowed(context: &Context, step: &UndoStep) -> bool {
    let rights = context.evaluator().rights(&text::to_path(&step.path));
    rights.contains(Rights(step.need)) && (!step.makes_link || rights.allows_symbolic_links())
}

impl Verb for UndoChanges {
    const NAME: &str = "undo_changes";
    const DESCRIPTION: &str = "Undo one `call` from list_changes, go back to `before` one, or restore some `paths`.";
    const EFFECT: Effect = Effect::Alters;
    const LOGGED: &[&str] = &["call", "before", "paths", "restored", "why"];
    const LIST: Option<&str> = Some("restored");
    type Output = Undone;

    fn describe_change(&self, _: &Context) -> Option<ChangeLabel> {
        let calls = self.call.iter().cloned().chain(self.before.iter().map(|id| format!("before={id}")));
        Some(ChangeLabel::of_command(&calls.chain(self.paths.clone()).collect::<Vec<_>>()))
    }

    async fn call(self, call: &Call) -> Result<Undone, Failure> {
        if self.call.is_none() && self.before.is_none() && self.paths.is_empty() {
            return Err(Failure::Error(
                "give `call`, `before` or `paths`; the path of the workspace undoes all".into(),
            ));
        }
        let absolute = |path: &String| text::from_path(agsh_sys::path::normalize(&text::to_path(&call.absolute(path))));
        let selection =
            Selection { call: self.call, before: self.before, paths: self.paths.iter().map(absolute).collect() };
        let run = call.record.id.to_string();
        let request =
            |allowed| Request::Undo { run: run.clone(), call_id: call.id, selection: selection.clone(), allowed };
        let mut steps = call.ask_recorder(request(None)).await?.steps;
        steps.retain(|step| is_allowed(call, step));
        let mut done = call.ask_recorder(request(Some(steps))).await?;
        done.left.retain(|left| may_read(call, &left.path));
        Ok(Undone { restored: done.steps.into_iter().map(|step| step.path).collect(), left: done.left })
    }
}
