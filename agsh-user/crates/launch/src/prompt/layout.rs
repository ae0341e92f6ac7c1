//! The prompt's text, in lines that fit the terminal.

use agsh_base::text;

use crate::prompt::question::Question;

/// The most lines for the agent's reason.
const MAX_REASON_LINES: usize = 3;
/// The lines for the choices and for the typed answer, on a narrow terminal.
const RESERVED_LINES: usize = 5;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Choice {
    Once = 1,
    ForRun = 2,
    Always = 3,
    No = 4,
}

pub(super) struct Layout {
    pub lines: Vec<String>,
    pub choices: Vec<Choice>,
}

/// `manifest` is the name of the file that "always" would change, if it can be chosen.
pub(super) fn lay_out(question: &Question, manifest: Option<&str>, (rows, columns): (usize, usize)) -> Layout {
    let wrapped = |line: &str| wrap(&text::printable(line), columns);
    let who = if question.is_of_descendant { "a child of this run" } else { "this run" };
    let mut lines = wrapped(&if question.is_held && question.is_for_a_command {
        format!("agsh: {who} wants to start a command that takes your approval")
    } else if question.is_held {
        format!("agsh: {who} wants to connect to a host that it has not declared")
    } else {
        format!("agsh: {who} asks for more rights")
    });
    let rights: Vec<_> = question.rights.iter().flat_map(|right| wrapped(&format!("  {right}"))).collect();
    let mut choices = vec![Choice::No];
    // Nobody may approve what they cannot read whole.
    if lines.len() + rights.len() + RESERVED_LINES > rows {
        lines.extend(wrapped("They do not fit here. Enlarge the window, or see `agsh requests`."));
    } else {
        lines.extend(rights);
        choices.splice(..0, [Choice::Once, Choice::ForRun].into_iter().chain(manifest.map(|_| Choice::Always)));
    }
    let note = match &question.problem {
        Some(problem) => wrapped(&format!("That did not work: {problem}")),
        None if question.is_held => Vec::new(),
        None => wrapped(&format!("The agent says: {}", question.reason)),
    };
    lines.extend(note.into_iter().take(MAX_REASON_LINES.min(rows.saturating_sub(lines.len() + RESERVED_LINES))));
    let label = |choice: &Choice| match choice {
        Choice::Once if question.is_held || question.is_for_a_command => "[1] once".into(),
        Choice::Once => "[1] once (10 minutes)".into(),
        Choice::ForRun => "[2] for this run".into(),
        Choice::Always => format!("[3] always (edits {})", manifest.unwrap_or_default()),
        Choice::No => "[4] no".into(),
    };
    lines.extend(wrapped(&choices.iter().map(label).collect::<Vec<String>>().join("  ")));
    if lines.len() >= rows {
        lines.truncate(rows.saturating_sub(1));
        choices = vec![Choice::No];
    }
    Layout { lines, choices }
}

/// Any character beyond ASCII is counted as two columns, which is the most that it takes.
fn wrap(line: &str, columns: usize) -> Vec<String> {
    let mut lines = vec![String::new()];
    let mut used = 0;
    for character in line.chars() {
        let width = if character.is_ascii() { 1 } else { 2 };
        if used + width > columns {
            lines.push(String::new());
            used = 0;
        }
        used += width;
        lines.last_mut().into_iter().for_each(|last| last.push(character));
    }
    lines
}
