//! Shows the oldest pending request, and acts on the answer.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use agsh_base::error::describe;
use agsh_base::text;
use agsh_project::amend::{Addition, ManifestFile};

use crate::prompt::keys::{Input, Keys};
use crate::prompt::layout::{Choice, lay_out};
use crate::prompt::question::{Answer, Attendance, Question};
use crate::prompt::screen::Screen;

/// A request that nobody answers in this time is taken off the screen, so that the run's output goes on.
const TIMEOUT: Duration = Duration::from_mins(10);

struct Shown {
    question: Question,
    keys: Keys,
    since: Instant,
    choices: Vec<Choice>,
    lines: Vec<String>,
}

pub(crate) struct Prompt {
    attendance: Attendance,
    manifest: Option<ManifestFile>,
    pub screen: Screen,
    pending: Vec<Question>,
    /// The pending requests that have been answered or passed over.
    done: Vec<Question>,
    shown: Option<Shown>,
}

impl Prompt {
    pub(crate) fn new(attendance: Attendance, manifest: Option<ManifestFile>, size: (u16, u16)) -> Self {
        Self { attendance, manifest, screen: Screen::new(size), pending: Vec::new(), done: Vec::new(), shown: None }
    }

    pub(crate) fn changed(&self) -> BorrowedFd<'_> {
        self.attendance.questions.changed()
    }

    pub(crate) fn is_shown(&self) -> bool {
        self.shown.is_some()
    }

    /// Returns when [`Self::draw`] must be called again at the latest.
    pub(crate) fn timeout(&self) -> Option<Duration> {
        let wait = self.shown.as_ref()?.keys.wait(Instant::now());
        Some(if wait.is_zero() { Duration::from_secs(1) } else { wait })
    }

    pub(crate) fn take_changes(&mut self) {
        if let Some(pending) = self.attendance.questions.take() {
            self.done.retain(|question| pending.contains(question));
            self.pending = pending;
        }
    }

    pub(crate) fn has_question(&self) -> bool {
        self.next().is_some()
    }

    fn next(&self) -> Option<&Question> {
        self.pending.iter().find(|question| !self.done.contains(question))
    }

    fn additions(&self, question: &Question) -> Option<(&ManifestFile, Vec<Addition>)> {
        let manifest = self.manifest.as_ref().filter(|_| !question.is_of_descendant)?;
        Some((manifest, Addition::all_for(&question.rights, &question.manifest)?))
    }

    /// Returns the output that brings the terminal up to date.
    pub(crate) fn draw(&mut self) -> String {
        let now = Instant::now();
        if let Some(shown) = self.shown.as_ref().filter(|shown| now - shown.since > TIMEOUT) {
            self.done.push(shown.question.clone());
        }
        let Some(question) = self.next().cloned() else { return self.hide() };
        let name = self.additions(&question).and_then(|(manifest, _)| manifest.path.file_name().map(text::from_os));
        let mut layout = lay_out(&question, name.as_deref(), self.screen.size());
        let shown = self.shown.take().filter(|shown| shown.question.id == question.id);
        let (keys, since, drawn) =
            shown.map_or_else(|| (Keys::new(now), now, Vec::new()), |shown| (shown.keys, shown.since, shown.lines));
        layout.lines.push(if keys.wait(now).is_zero() {
            format!("Type a number and Enter: {}", String::from_iter(keys.typed.map(char::from)))
        } else {
            "Stop typing for a second.".into()
        });
        let output = if layout.lines == drawn { String::new() } else { self.screen.cover(&layout.lines) };
        self.shown = Some(Shown { question, keys, since, choices: layout.choices, lines: layout.lines });
        output
    }

    /// Returns the output that takes the prompt away. A request that is still pending is shown again by [`Self::draw`].
    pub(crate) fn hide(&mut self) -> String {
        self.shown = None;
        self.screen.restore()
    }

    pub(crate) fn resize(&mut self, size: (u16, u16)) {
        self.screen.resize(size);
        if let Some(shown) = &mut self.shown {
            shown.lines.clear();
        }
    }

    /// Takes input from the terminal, and returns whether it is for the run.
    pub(crate) fn take_input(&mut self, bytes: &[u8]) -> bool {
        let Some(shown) = &mut self.shown else { return true };
        let choice = match shown.keys.take(bytes, Instant::now()) {
            Input::ForRun => return true,
            Input::Consumed => None,
            Input::Interrupt => Some(Choice::No),
            Input::Digit(digit) => shown.choices.iter().copied().find(|choice| *choice as u8 == digit),
        };
        if let Some(choice) = choice {
            let question = shown.question.clone();
            self.answer(question, choice);
        }
        false
    }

    fn answer(&mut self, question: Question, choice: Choice) {
        if let Some((manifest, additions)) = self.additions(&question).filter(|_| choice == Choice::Always)
            && let Err(error) = manifest.amend(&additions)
        {
            let problem = format!("cannot change {}: {}", manifest.path.display(), describe(error.as_ref()));
            if let Some(pending) = self.pending.iter_mut().find(|pending| pending.id == question.id) {
                pending.problem = Some(problem);
            }
            return;
        }
        let answer = match choice {
            Choice::Once => Answer::Once,
            Choice::ForRun | Choice::Always => Answer::ForRun,
            Choice::No => Answer::No,
        };
        (self.attendance.reply)(question.id.clone(), answer);
        self.done.push(question);
    }
}
