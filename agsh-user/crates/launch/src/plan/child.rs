//! Turns a task into a request for a child run.

use agsh_ipc::launch::Spawn;

use crate::plan::definition::{ITEM, Task};
use crate::run::work::Work;

/// Returns the request and the work for one run of `task`, with `${item}` replaced by `item`. The run gets the label
/// `task`, whose value is the task's name.
pub(crate) fn request_for(task: &Task, item: Option<&str>) -> (Spawn, Work) {
    let fill = |text: &String| item.map_or_else(|| text.clone(), |item| text.replace(ITEM, item));
    let work = match &task.prompt {
        Some(prompt) => Work::Prompt { prompt: fill(prompt), flags: vec!["--stdin".into()] },
        None => Work::Command(task.command.iter().map(|word| fill(word).into()).collect()),
    };
    let labels = task.scope.iter().map(|(key, value)| (key.clone(), fill(value)));
    let spawn = Spawn {
        manifest: task.manifest.clone(),
        roles: task.roles.clone(),
        workspace: task.workspace.clone(),
        command: work.for_log(),
        scope: [("task".into(), task.name.clone())].into_iter().chain(labels).collect(),
        ..Spawn::default()
    };
    (spawn, work)
}
