//! `agsh diff`: compares what two runs did.

use agsh_base::home::Home;
use agsh_compare::diff::diff;
use agsh_compare::{Diff, Difference, RunHistory};
use clap::builder::NonEmptyStringValueParser;

use crate::commands::compare::past_run::read_history;
use crate::commands::compare::print::{print_json, print_lines};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A run's id, as `agsh ps --all` shows it. What only this run has is marked with `-`.
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    a: String,
    /// The other run, marked with `+`.
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    b: String,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
}

pub(crate) async fn run(home: &Home, args: Args) -> anyhow::Result<bool> {
    show(&read_history(home, &args.a).await?, &read_history(home, &args.b).await?, args.json)
}

/// Prints the differences between two runs, and returns whether they did the same.
pub(crate) fn show(a: &RunHistory, b: &RunHistory, json: bool) -> anyhow::Result<bool> {
    let diff = diff(a, b)?;
    if json {
        print_json(&diff)?;
    } else {
        print_lines(&describe(&diff))?;
    }
    Ok(diff.same)
}

fn describe(diff: &Diff) -> Vec<String> {
    let Diff { a, b, calls_alike, .. } = diff;
    let mut lines = match &diff.first {
        None => vec![format!("Runs {a} and {b} did the same, in {calls_alike} calls.")],
        Some(first) => {
            let head =
                [format!("--- run {a}"), format!("+++ run {b}"), format!("First divergence, in {}:", title(first))];
            head.into_iter().chain(sides(first)).collect()
        }
    };
    for part in diff.differences.chunk_by(|one, other| one.part == other.part) {
        let alike = if part[0].part == "call" { format!(" ({calls_alike} more are alike)") } else { String::new() };
        lines.extend([String::new(), format!("In {}{alike}:", title(&part[0]))]);
        lines.extend(part.iter().flat_map(sides));
    }
    if diff.more > 0 {
        lines.push(format!("{} more differences are not listed.", diff.more));
    }
    lines.extend(diff.notes.iter().map(|note| format!("Note: {note}.")));
    lines
}

fn title(difference: &Difference) -> String {
    format!("the {}{}", difference.part, if matches!(difference.part, "call" | "effect") { "s" } else { "" })
}

fn sides(difference: &Difference) -> impl Iterator<Item = String> {
    [('-', &difference.a), ('+', &difference.b)].into_iter().filter_map(|(mark, side)| {
        let side = side.as_ref()?;
        Some(format!("{mark} {}{}", side.text, side.seq.map(|seq| format!(" (event {seq})")).unwrap_or_default()))
    })
}
