//! Reads and validates a plan file.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use agsh_policy::error::suggest;
use agsh_policy::{Limits, Source};
use serde::Deserialize;
use toml::Spanned;

use crate::label::parse_label;
use crate::plan::definition::{ITEM, Items, MAX_RUNS, Plan, Task};

const VERSION: u32 = 1;
const DEFAULT_PARALLEL: usize = 4;
/// Half the number of live descendants that a run may have, because a task with an engine takes two runs.
const MAX_PARALLEL: usize = 32;
const MAX_NAME_BYTES: usize = 64;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PlanFile {
    version: Spanned<u32>,
    #[serde(default)]
    role: Names,
    manifest: Option<PathBuf>,
    #[serde(default)]
    budget: Budget,
    parallel: Option<Spanned<usize>>,
    #[serde(default)]
    task: Vec<TaskTable>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Budget {
    calls: Option<u64>,
    tokens: Option<u64>,
    children: Option<u64>,
}

/// One `[[task]]` table, as it is written in the file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TaskTable {
    name: Spanned<String>,
    #[serde(default)]
    role: Names,
    manifest: Option<PathBuf>,
    #[serde(default)]
    workspace: PathBuf,
    #[serde(default)]
    scope: BTreeMap<String, Spanned<Scalar>>,
    prompt: Option<String>,
    command: Option<Vec<String>>,
    after: Option<Spanned<Names>>,
    for_each: Option<Spanned<ForEach>>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(untagged, expecting = "this must be a name in quotes, or a list of them")]
enum Names {
    One(String),
    Several(Vec<String>),
    #[default]
    #[serde(skip)]
    None,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "this must be a string or a whole number")]
enum Scalar {
    Text(String),
    Number(i64),
}

#[derive(Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "this must be a list of strings or numbers, or { lines_of = \"TASK\" }"
)]
enum ForEach {
    Listed(Vec<Scalar>),
    Lines { lines_of: String },
}

impl Names {
    fn to_vec(&self) -> Vec<String> {
        match self {
            Self::One(name) => vec![name.clone()],
            Self::Several(names) => names.clone(),
            Self::None => Vec::new(),
        }
    }
}

impl Scalar {
    fn text(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Number(number) => number.to_string(),
        }
    }
}

/// A byte range in the file, and a message about it. The part of the message after `; ` is shown as advice.
type SpannedError = (Range<usize>, String);

/// Reads a plan file and the manifests of its tasks. Paths of manifests are relative to the plan's directory.
pub fn read_plan(path: &Path) -> anyhow::Result<Plan> {
    let source = Source::read(path)?;
    let path = std::path::absolute(path)?;
    let file: PlanFile = source.parse()?;
    let mut tasks = file.check().map_err(|(span, message)| source.error(span, &message))?;
    for (task, table) in tasks.iter_mut().zip(&file.task) {
        if let Some(manifest) = &table.manifest {
            task.manifest = Some(Source::read(&path.with_file_name(manifest))?.into_parts());
        }
    }
    let Budget { calls, tokens, children } = file.budget;
    let plan = Plan {
        roles: file.role.to_vec(),
        manifest: file.manifest.as_ref().map(|manifest| path.with_file_name(manifest)),
        budget: Limits { calls, tokens, children, ..Limits::default() },
        parallel: file.parallel.map_or(DEFAULT_PARALLEL, Spanned::into_inner),
        tasks,
        path,
    };
    // Refuse a plan that is too large to pass on before anything is started or stored.
    plan.to_argument()?;
    Ok(plan)
}

impl PlanFile {
    fn check(&self) -> Result<Vec<Task>, SpannedError> {
        if *self.version.get_ref() != VERSION {
            return Err((
                self.version.span(),
                format!("unknown version; this release reads only `version = {VERSION}`"),
            ));
        }
        if let Some(parallel) = &self.parallel
            && !(1..=MAX_PARALLEL).contains(parallel.get_ref())
        {
            return Err((parallel.span(), format!("invalid `parallel`; write a number from 1 to {MAX_PARALLEL}")));
        }
        if self.task.is_empty() {
            return Err((0..0, "the plan has no tasks; add one under [[task]]".into()));
        }
        let mut tasks = Vec::new();
        let mut runs = 0;
        for (index, table) in self.task.iter().enumerate() {
            let task = self.check_task(table, index)?;
            runs += task.known_runs().max(1);
            if runs > MAX_RUNS {
                return Err((table.name.span(), format!("this passes the limit of {MAX_RUNS} runs; split the plan")));
            }
            tasks.push(task);
        }
        let Some(cycle) = find_cycle(&tasks) else { return Ok(tasks) };
        let names: Vec<_> = cycle.iter().chain(cycle.first()).map(|&index| tasks[index].name.as_str()).collect();
        Err((
            self.task[cycle[0]].name.span(),
            format!("these wait for each other in a cycle: {}; drop one `after`", names.join(" → ")),
        ))
    }

    fn index_of(&self, name: &str, span: Range<usize>) -> Result<usize, SpannedError> {
        let names = || self.task.iter().map(|task| task.name.get_ref().as_str());
        names()
            .position(|known| known == name)
            .ok_or_else(|| (span, format!("there is no task `{name}`; {}", suggest(name, names()))))
    }

    fn check_task(&self, table: &TaskTable, index: usize) -> Result<Task, SpannedError> {
        let name = table.name.get_ref();
        let span = table.name.span();
        let require = |holds: bool, problem: &str| if holds { Ok(()) } else { Err((span.clone(), problem.to_owned())) };
        let is_plain = name.chars().all(|c| c.is_alphanumeric() || "-_. ".contains(c));
        require(
            is_plain && (1..=MAX_NAME_BYTES).contains(&name.len()),
            "this is not a task's name; use up to 64 letters, digits, spaces, `-`, `_` and `.`",
        )?;
        require(self.index_of(name, span.clone())? == index, "an earlier task has this name; choose another")?;
        require(
            table.prompt.is_some() != table.command.is_some(),
            "a task does one thing; give it either `prompt` or `command`",
        )?;
        let prompt = table.prompt.clone();
        let command = table.command.clone().unwrap_or_default();
        require(
            prompt.iter().chain(command.first()).any(|text| !text.trim().is_empty()),
            "this task's prompt or command is empty; write one",
        )?;
        let roles = table.role.to_vec();
        require(
            !roles.is_empty() || table.manifest.is_some(),
            "a task is granted nothing by default; give it a `role` or a `manifest`",
        )?;

        let mut scope = BTreeMap::new();
        for (key, value) in &table.scope {
            parse_label(&format!("{key}:{}", value.get_ref().text())).map_err(|problem| (value.span(), problem))?;
            scope.insert(key.clone(), value.get_ref().text());
        }
        let mut after = Vec::new();
        if let Some(names) = &table.after {
            for name in names.get_ref().to_vec() {
                after.push(self.index_of(&name, names.span())?);
            }
        }
        let items = match table.for_each.as_ref().map(|each| (each.get_ref(), each.span())) {
            None => Items::None,
            Some((ForEach::Listed(items), _)) => Items::Listed(items.iter().map(Scalar::text).collect()),
            Some((ForEach::Lines { lines_of }, span)) => Items::LinesOf(self.index_of(lines_of, span)?),
        };
        let uses_item = prompt.iter().chain(&command).chain(scope.values()).any(|text| text.contains(ITEM));
        require(!uses_item || table.for_each.is_some(), "this task uses ${item}, and has no list; add `for_each`")?;
        if let Items::LinesOf(source) = items
            && !after.contains(&source)
        {
            after.push(source);
        }
        Ok(Task {
            name: name.clone(),
            roles,
            manifest: None,
            workspace: table.workspace.clone(),
            scope,
            prompt,
            command,
            after,
            items,
        })
    }
}

/// Finds a dependency cycle: a list of tasks in which each waits for the next, and the last waits for the first.
fn find_cycle(tasks: &[Task]) -> Option<Vec<usize>> {
    let mut can_run = vec![false; tasks.len()];
    while let Some(next) =
        (0..tasks.len()).find(|&it| !can_run[it] && tasks[it].after.iter().all(|&other| can_run[other]))
    {
        can_run[next] = true;
    }
    // Every task that cannot run waits for another such task, so following those edges must lead into a cycle.
    let mut path = vec![can_run.iter().position(|can| !can)?];
    loop {
        let next = *tasks[*path.last()?].after.iter().find(|&&other| !can_run[other])?;
        if let Some(start) = path.iter().position(|&seen| seen == next) {
            return Some(path.split_off(start));
        }
        path.push(next);
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;
    use agsh_fuzz::assert_printable;

    /// In a plan that passes validation, every task can eventually run.
    #[test]
    fn plan() {
        let seed = "version = 1\nparallel = 2\ntask = [\n\
                    { name = 'a', role = 'r', command = ['x'], for_each = [1, 'y'] },\n\
                    { name = 'b', role = ['r'], prompt = '${item}', for_each = { lines_of = 'a' }, scope.k = 1 },\n\
                    { name = 'c', manifest = 'm', prompt = 'p', after = ['a', 'b'] },\n]";
        agsh_fuzz::run(&[seed], "'a' 'b' 'c' ,after='c' ,after='b' , [] ${item} : \\u001b é", |input| {
            let Ok(source) = Source::received("plan.toml", &String::from_utf8_lossy(input)) else { return };
            let check = |file: PlanFile| file.check().map_err(|(span, message)| source.error(span, &message));
            let tasks = match source.parse().and_then(check) {
                Ok(tasks) => tasks,
                Err(error) => return assert_printable(error),
            };
            let mut done = vec![false; tasks.len()];
            for (index, task) in tasks.iter().enumerate().cycle().take(tasks.len().pow(2)) {
                done[index] = task.after.iter().all(|&other| done[other]);
                assert!(!matches!(task.items, Items::LinesOf(source) if !task.after.contains(&source)));
            }
            assert!(!done.contains(&false) && tasks.iter().map(Task::known_runs).sum::<usize>() <= MAX_RUNS);
        });
    }
}
