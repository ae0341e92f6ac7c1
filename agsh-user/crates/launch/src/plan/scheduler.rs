//! Starts each task once those that it waits for have succeeded. This runs inside the plan's run.

use std::collections::BTreeMap;
use std::sync::mpsc;

use agsh_base::home::Home;
use agsh_base::text;
use anyhow::ensure;

use crate::input::{MAX_INPUT_BYTES, read_input};
use crate::plan::definition::{Items, MAX_RUNS, Plan, Task};
use crate::plan::runner::{News, Outcome, Runner};
use crate::plan::summary::{Entry, State, Summary, TICK};
use crate::run::environment::CallerEnv;

#[derive(clap::Args)]
pub struct Inner {
    plan: String,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Give standard input to the tasks that wait for no other.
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

pub fn run_plan(Inner { plan, options }: &Inner) -> anyhow::Result<()> {
    let plan: Plan = serde_json::from_str(plan)?;
    let input = options.stdin.then(read_input).transpose()?.unwrap_or_default();
    let runner = &Runner::new(Home::from_env(), CallerEnv::own(BTreeMap::new())?);
    let mut summary = Summary::new(plan.tasks.iter().map(|task| task.name.clone()));
    let (teller, news) = mpsc::channel();
    std::thread::scope(|scope| {
        loop {
            while unfold(&plan, &mut summary) {}
            let room = plan.parallel - summary.count(State::Running);
            let ready: Vec<_> = summary.places(State::Ready).take(room).collect();
            for place in ready {
                let (task, item) = (&plan.tasks[place.0], summary.entry(place).item.clone());
                let (input, teller) = (input_of(&plan, task, &summary, &input), teller.clone());
                summary.entry(place).begin();
                std::thread::Builder::new().spawn_scoped(scope, move || {
                    let tell = |news| drop(teller.send((place, news)));
                    let ran = input.and_then(|input| runner.run(task, item.as_deref(), input, &tell));
                    tell(News::Ended(ran.unwrap_or_else(|error| Outcome::not_started(&error))));
                })?;
            }
            summary.show();
            if summary.count(State::Running) == 0 {
                return anyhow::Ok(());
            }
            match news.recv_timeout(TICK) {
                Ok((_, News::Delayed(why))) => summary.note_delay(why),
                Ok((place, News::Started(run_id))) => summary.note_start(place, run_id),
                Ok((place, News::Ended(outcome))) => {
                    // Each of the others would wait for as long again.
                    if outcome.lacks_services {
                        summary.skip_the_rest("agsh's services did not come back");
                    }
                    let entry = summary.entry(place);
                    entry.end(if outcome.has_succeeded { State::Succeeded } else { State::Failed });
                    (entry.exit_code, entry.output, entry.errors) = (outcome.exit_code, outcome.output, outcome.errors);
                }
                Err(_) => {}
            }
        }
    })?;
    summary.conclude(options.json)
}

/// Settles the first waiting task that need wait no longer, and returns whether there was one.
fn unfold(plan: &Plan, summary: &mut Summary) -> bool {
    let is_over = |&other: &usize| summary.of(other).iter().all(|entry| entry.state.is_over());
    let Some((place, _)) =
        summary.places(State::Waiting).find(|&(place, _)| plan.tasks[place].after.iter().all(is_over))
    else {
        return false;
    };
    let task = &plan.tasks[place];
    let settled = |state, errors| vec![Entry { errors, ..Entry::new(&task.name, None, state) }];
    let failed =
        task.after.iter().find(|&&other| summary.of(other).iter().any(|entry| entry.state != State::Succeeded));
    let items: Vec<_> = match &task.items {
        Items::None => vec![None],
        Items::Listed(items) => items.iter().cloned().map(Some).collect(),
        Items::LinesOf(source) => {
            let lines = summary.of(*source).iter().flat_map(|entry| entry.output.lines()).map(str::trim);
            lines.filter(|line| !line.is_empty()).take(MAX_RUNS + 1).map(|line| Some(line.into())).collect()
        }
    };
    let others = plan.tasks.iter().enumerate().filter(|(other, _)| *other != place);
    let taken: usize = others.map(|(other, task)| task.known_runs().max(summary.of(other).len())).sum();
    let entries = match failed {
        Some(&other) => settled(State::Skipped, format!("{} did not succeed", plan.tasks[other].name)),
        None if taken + items.len() > MAX_RUNS => {
            settled(State::Failed, format!("its list would take the plan past {MAX_RUNS} runs"))
        }
        None => items.into_iter().map(|item| Entry::new(&task.name, item, State::Ready)).collect(),
    };
    summary.replace(place, entries);
    true
}

/// What the tasks before it wrote. A model is told whose each part is.
fn input_of(plan: &Plan, task: &Task, summary: &Summary, given: &str) -> anyhow::Result<String> {
    let is_its_list = |other: usize| matches!(task.items, Items::LinesOf(source) if source == other);
    let before = task.after.iter().filter(|&&other| !is_its_list(other)).flat_map(|&other| summary.of(other));
    let mut input = if task.after.is_empty() { given.to_owned() } else { String::new() };
    for entry in before.filter(|entry| !entry.output.is_empty()) {
        input.extend(task.prompt.as_ref().map(|_| format!("The task {} gave:\n", entry.title())));
        input += &entry.output;
        input.extend((!input.ends_with('\n')).then_some('\n'));
        ensure!(
            input.len() as u64 <= MAX_INPUT_BYTES,
            "the tasks before it in {} wrote over {} MiB",
            text::from_os(&plan.path),
            MAX_INPUT_BYTES >> 20
        );
    }
    Ok(input)
}
