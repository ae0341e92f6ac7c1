//! Tracks and displays the progress of a plan. A terminal gets status lines that are redrawn, and any other output gets
//! one line for each change.

use std::io::{IsTerminal as _, Write as _, stderr, stdout};
use std::time::{Duration, Instant};

use agsh_base::{output, text};
use anyhow::ensure;
use serde::Serialize;

/// How often the status lines are redrawn, to update their elapsed times.
pub(crate) const REDRAW_INTERVAL: Duration = Duration::from_secs(1);
/// How many live runs the status lines show. Lines that have scrolled off the screen cannot be redrawn.
const LIVE_LINES: usize = 12;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum State {
    Waiting,
    Ready,
    Running,
    Succeeded,
    Failed,
    Skipped,
}

/// One run of a task. Until the task has been expanded into runs, one entry stands for the whole task.
#[derive(Serialize)]
pub(crate) struct Entry {
    pub task: String,
    pub item: Option<String>,
    pub state: State,
    pub run_id: Option<String>,
    pub exit_code: Option<u8>,
    pub seconds: f32,
    pub output: String,
    /// The end of the run's standard error, or the reason why it did not run.
    pub errors: String,
    #[serde(skip)]
    pub began: Option<Instant>,
    /// The last state for which a permanent line was printed.
    #[serde(skip)]
    pub printed_state: Option<State>,
}

/// The index of a task in the plan, and the index of a run among that task's runs.
pub(crate) type EntryIndex = (usize, usize);

pub(crate) struct Summary {
    tasks: Vec<Vec<Entry>>,
    /// The number of status lines at the bottom of the terminal, which the next redraw erases.
    drawn_lines: usize,
    /// The reasons why starts were delayed. Each reason is shown once.
    delays: Vec<String>,
    delays_shown: usize,
}

impl State {
    pub(crate) fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Skipped)
    }
}

impl Entry {
    pub(crate) fn new(task: &str, item: Option<String>, state: State) -> Self {
        Self {
            task: task.into(),
            item,
            state,
            run_id: None,
            exit_code: None,
            seconds: 0.0,
            output: String::new(),
            errors: String::new(),
            began: None,
            printed_state: None,
        }
    }

    pub(crate) fn begin(&mut self) {
        self.state = State::Running;
        self.began = Some(Instant::now());
    }

    pub(crate) fn end(&mut self, state: State) {
        self.state = state;
        self.seconds = self.began.take().map_or(0.0, |began| began.elapsed().as_secs_f32());
    }

    pub(crate) fn title(&self) -> String {
        self.item.as_ref().map_or_else(|| self.task.clone(), |item| format!("{} [{}]", self.task, text::clip(item)))
    }

    fn line(&self) -> String {
        let title = self.title();
        let seconds = self.began.map_or(self.seconds, |began| began.elapsed().as_secs_f32());
        let run = self.run_id.as_ref().map(|run| format!(" (run {run}, {seconds:.0} s)")).unwrap_or_default();
        let reason = self
            .errors
            .lines()
            .rfind(|line| !line.trim().is_empty())
            .map(|line| format!(": {line}"))
            .unwrap_or_default();
        let status = self.exit_code.map(|code| format!(" with status {code}")).unwrap_or_default();
        text::printable(&match self.state {
            State::Succeeded => format!("✓ {title} succeeded{run}"),
            State::Failed => format!("✗ {title} failed{status}{run}{reason}"),
            State::Skipped => format!("- {title} was skipped{reason}"),
            _ if self.run_id.is_none() => format!("… {title} is starting"),
            _ => format!("… {title} is running{run}"),
        })
    }
}

impl Summary {
    pub(crate) fn new(tasks: impl Iterator<Item = String>) -> Self {
        Self {
            tasks: tasks.map(|task| vec![Entry::new(&task, None, State::Waiting)]).collect(),
            drawn_lines: 0,
            delays: Vec::new(),
            delays_shown: 0,
        }
    }

    pub(crate) fn entries_of(&self, task: usize) -> &[Entry] {
        &self.tasks[task]
    }

    pub(crate) fn replace(&mut self, task: usize, entries: Vec<Entry>) {
        self.tasks[task] = entries;
    }

    pub(crate) fn entry(&mut self, (task, run): EntryIndex) -> &mut Entry {
        &mut self.tasks[task][run]
    }

    pub(crate) fn note_delay(&mut self, reason: String) {
        if !self.delays.contains(&reason) {
            self.delays.push(reason);
        }
    }

    /// Records that a run has started, and restarts its timer so that retries do not count as running time.
    pub(crate) fn note_start(&mut self, index: EntryIndex, run_id: String) {
        let entry = self.entry(index);
        entry.begin();
        entry.run_id = Some(run_id);
    }

    pub(crate) fn skip_the_rest(&mut self, reason: &str) {
        for entry in self.tasks.iter_mut().flatten() {
            if matches!(entry.state, State::Waiting | State::Ready) {
                entry.state = State::Skipped;
                entry.errors = reason.into();
            }
        }
    }

    pub(crate) fn indexes_in(&self, state: State) -> impl Iterator<Item = EntryIndex> {
        let all = self
            .tasks
            .iter()
            .enumerate()
            .flat_map(|(task, runs)| (0..).zip(runs).map(move |(run, entry)| (task, run, entry)));
        all.filter(move |(_, _, entry)| entry.state == state).map(|(task, run, _)| (task, run))
    }

    pub(crate) fn count(&self, state: State) -> usize {
        self.indexes_in(state).count()
    }

    fn totals(&self) -> String {
        let to_do = self.count(State::Waiting) + self.count(State::Ready);
        let counts = [
            (State::Succeeded, "succeeded"),
            (State::Failed, "failed"),
            (State::Skipped, "skipped"),
            (State::Running, "running"),
        ];
        let counts = counts.into_iter().map(|(state, name)| (self.count(state), name)).chain([(to_do, "to do")]);
        counts
            .filter(|(count, _)| *count > 0)
            .map(|(count, name)| format!("{count} {name}"))
            .collect::<Vec<_>>()
            .join(", ")
    }

    pub(crate) fn show(&mut self) {
        let is_live = stderr().is_terminal();
        let mut text = if self.drawn_lines > 0 { format!("\x1b[{}F\x1b[J", self.drawn_lines) } else { String::new() };
        for reason in &self.delays[self.delays_shown..] {
            text += &text::printable(&format!("… waiting to start more: {reason}"));
            text.push('\n');
        }
        self.delays_shown = self.delays.len();
        for entry in self.tasks.iter_mut().flatten() {
            let is_worth_a_line = entry.state.is_final() || (!is_live && entry.run_id.is_some());
            if is_worth_a_line && entry.printed_state != Some(entry.state) {
                entry.printed_state = Some(entry.state);
                text += &(entry.line() + "\n");
            }
        }
        let mut status_lines = Vec::new();
        if is_live {
            let running = self.tasks.iter().flatten().filter(|entry| entry.state == State::Running);
            status_lines.extend(running.take(LIVE_LINES).map(Entry::line));
        }
        if !status_lines.is_empty() {
            status_lines.push(self.totals());
        }
        // Turn off line wrapping, since a wrapped line would take more rows than `drawn_lines` counts.
        text.extend(status_lines.iter().map(|line| format!("\x1b[?7l{line}\x1b[?7h\n")));
        self.drawn_lines = status_lines.len();
        let _ = stderr().write_all(text.as_bytes());
    }

    /// Prints the output of all runs. Returns an error unless all of them succeeded.
    pub(crate) fn print_results(&self, json: bool) -> anyhow::Result<()> {
        let entries: Vec<_> = self.tasks.iter().flatten().collect();
        if json {
            output::print(&mut stdout(), &output::json(&entries)?)?;
        } else {
            for entry in entries.iter().filter(|entry| !entry.output.is_empty()) {
                let output =
                    if stdout().is_terminal() { text::printable_lines(&entry.output) } else { entry.output.clone() };
                output::print(
                    &mut stdout(),
                    &format!("== {} ==\n{}", text::printable(&entry.title()), output.trim_end_matches('\n')),
                )?;
            }
        }
        ensure!(self.count(State::Succeeded) == entries.len(), "{}", self.totals());
        output::print_error(&self.totals());
        Ok(())
    }
}
