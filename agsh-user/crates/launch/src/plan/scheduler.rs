//! `agsh internal plan`: starts each task once its dependencies have succeeded. This process is the command of the
//! plan's own run.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::sync::mpsc;

use agsh_base::home::Home;
use agsh_base::text;
use anyhow::ensure;

use crate::input::{MAX_INPUT_BYTES, read_input};
use crate::plan::definition::{Items, MAX_RUNS, Plan, Task};
use crate::plan::runner::{Outcome, RunEvent, Runner};
use crate::plan::summary::{Entry, REDRAW_INTERVAL, State, Summary};
use crate::run::environment::CallerEnv;

#[derive(clap::Args)]
pub struct Args {
    plan: String,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Pass standard input to the tasks that have no dependencies.
    #[arg(long)]
    stdin: bool,
    /// Print the results as JSON.
    #[arg(long)]
    json: bool,
}

impl Options {
    /// Returns the flags that pass these options on to `agsh internal plan`.
    pub(crate) fn to_flags(&self) -> Vec<String> {
        let mut flags = Vec::new();
        if self.stdin {
            flags.push("--stdin".into());
        }
        if self.json {
            flags.push("--json".into());
        }
        flags
    }
}

pub fn run_plan(Args { plan, options }: &Args) -> anyhow::Result<()> {
    let plan: Plan = serde_json::from_str(plan)?;
    let input = if options.stdin { read_input()? } else { String::new() };
    let runner = &Runner::new(Home::from_env(), CallerEnv::capture(BTreeMap::new())?);
    let mut summary = Summary::new(plan.tasks.iter().map(|task| task.name.clone()));
    let (sender, events) = mpsc::channel();
    std::thread::scope(|scope| {
        loop {
            while resolve_next_task(&plan, &mut summary) {}
            let free_slots = plan.parallel - summary.count(State::Running);
            let ready: Vec<_> = summary.indexes_in(State::Ready).take(free_slots).collect();
            for index in ready {
                let task = &plan.tasks[index.0];
                let item = summary.entry(index).item.clone();
                let input = input_of(&plan, task, &summary, &input);
                let sender = sender.clone();
                summary.entry(index).begin();
                std::thread::Builder::new().spawn_scoped(scope, move || {
                    let notify = |event| {
                        let _ = sender.send((index, event));
                    };
                    let result = input.and_then(|input| runner.run(task, item.as_deref(), input, &notify));
                    notify(RunEvent::Ended(result.unwrap_or_else(|error| Outcome::not_started(&error))));
                })?;
            }
            summary.show();
            if summary.count(State::Running) == 0 {
                return anyhow::Ok(());
            }
            match events.recv_timeout(REDRAW_INTERVAL) {
                Ok((_, RunEvent::Delayed(reason))) => summary.note_delay(reason),
                Ok((index, RunEvent::Started(run_id))) => summary.note_start(index, run_id),
                Ok((index, RunEvent::Ended(outcome))) => {
                    // Skip the remaining tasks, since each would wait for the services just as long.
                    if outcome.lacks_services {
                        summary.skip_the_rest("agsh's services did not come back");
                    }
                    let entry = summary.entry(index);
                    entry.end(if outcome.has_succeeded { State::Succeeded } else { State::Failed });
                    entry.exit_code = outcome.exit_code;
                    entry.output = outcome.output;
                    entry.errors = outcome.errors;
                }
                Err(_) => {}
            }
        }
    })?;
    summary.print_results(options.json)
}

/// Takes the first waiting task whose dependencies have all finished, and expands it into ready runs or marks it as
/// skipped or failed. Returns whether there was such a task.
fn resolve_next_task(plan: &Plan, summary: &mut Summary) -> bool {
    let is_final = |&other: &usize| summary.entries_of(other).iter().all(|entry| entry.state.is_final());
    let Some((index, _)) =
        summary.indexes_in(State::Waiting).find(|&(index, _)| plan.tasks[index].after.iter().all(is_final))
    else {
        return false;
    };
    let task = &plan.tasks[index];
    let settled = |state, errors| vec![Entry { errors, ..Entry::new(&task.name, None, state) }];
    let failed =
        task.after.iter().find(|&&other| summary.entries_of(other).iter().any(|entry| entry.state != State::Succeeded));
    let items: Vec<_> = match &task.items {
        Items::None => vec![None],
        Items::Listed(items) => items.iter().cloned().map(Some).collect(),
        Items::LinesOf(source) => {
            let lines = summary.entries_of(*source).iter().flat_map(|entry| entry.output.lines()).map(str::trim);
            lines.filter(|line| !line.is_empty()).take(MAX_RUNS + 1).map(|line| Some(line.into())).collect()
        }
    };
    let others = plan.tasks.iter().enumerate().filter(|(other, _)| *other != index);
    let taken: usize = others.map(|(other, task)| task.known_runs().max(summary.entries_of(other).len())).sum();
    let entries = match failed {
        Some(&other) => settled(State::Skipped, format!("{} did not succeed", plan.tasks[other].name)),
        None if taken + items.len() > MAX_RUNS => {
            settled(State::Failed, format!("its list would take the plan past {MAX_RUNS} runs"))
        }
        None => items.into_iter().map(|item| Entry::new(&task.name, item, State::Ready)).collect(),
    };
    summary.replace(index, entries);
    true
}

/// Builds a task's standard input from the output of its dependencies, except the one that supplies its `for_each`
/// list. A task with no dependencies gets the plan's input. For a prompt, each part is headed with the name of the task
/// that wrote it.
fn input_of(plan: &Plan, task: &Task, summary: &Summary, plan_input: &str) -> anyhow::Result<String> {
    let is_its_list = |other: usize| matches!(task.items, Items::LinesOf(source) if source == other);
    let before = task.after.iter().filter(|&&other| !is_its_list(other)).flat_map(|&other| summary.entries_of(other));
    let mut input = if task.after.is_empty() { plan_input.to_owned() } else { String::new() };
    for entry in before.filter(|entry| !entry.output.is_empty()) {
        if task.prompt.is_some() {
            writeln!(input, "The task {} gave:", entry.title())?;
        }
        input += &entry.output;
        if !input.ends_with('\n') {
            input.push('\n');
        }
        ensure!(
            input.len() as u64 <= MAX_INPUT_BYTES,
            "the tasks before it in {} wrote over {} MiB",
            text::from_os(&plan.path),
            MAX_INPUT_BYTES >> 20
        );
    }
    Ok(input)
}
