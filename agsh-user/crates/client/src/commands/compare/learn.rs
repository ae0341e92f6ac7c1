//! `agsh learn`

use std::collections::BTreeSet;
use std::io::Write as _;
use std::path::PathBuf;

use agsh_api::render;
use agsh_base::home::Home;
use agsh_base::output::{self, print_error};
use agsh_compare::learn::learn;
use agsh_compare::{Learned, Verdict, attempts, canonical};
use agsh_credentials::{MARK, find};
use agsh_manifest::AccessQuery;
use anyhow::{Context as _, ensure};
use serde::Serialize;

use crate::commands::compare::past_run::{Past, must_exist, read_story};
use crate::commands::compare::print::print_json;

/// Of a command, in the manifest's first line.
const TITLE_CHARS: usize = 80;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    past: Past,
    /// Write the manifest to this file, which must not exist.
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Print one JSON object, with the manifest in it.
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    lesson: Learned,
    /// What the run was refused, and would be again.
    denied: BTreeSet<String>,
}

pub(crate) async fn run(home: &Home, args: Args) -> anyhow::Result<bool> {
    let story = read_story(home, &args.past.run).await?;
    ensure!(
        story.has_kernel_events(),
        "the landlock tier logs nothing of what programs do, so there is nothing to learn from"
    );
    ensure!(story.has_reads(), "the log does not say what run {} read; start it again with --record", story.run_id);
    let workspace = args.past.workspace(&story)?;
    must_exist(&workspace)?;
    let (attempts, trace) = attempts::read(&story, &workspace);
    // The first release logged commands whole.
    let command = find::hide_in_command(&story.started.command, |_| Vec::new());
    let command: String = render::command(&command).chars().take(TITLE_CHARS).collect();
    let own = canonical::parse(&story.started.manifest, Some(&workspace))?;
    let mut lesson = learn(&trace, &own, home, &format!("Learned from run {}: {command}", story.run_id))?;
    lesson.warnings.extend(story.gaps());
    if own.canonical() != story.started.manifest && args.past.workspace.is_none() {
        lesson.warnings.push("the run's manifest has settings that are not learned; copy them by hand".into());
    }
    if lesson.manifest.lines().skip(1).any(|line| line.contains(MARK)) {
        lesson.warnings.push(format!("write a wildcard where the manifest has {MARK}"));
    }
    if trace.allowed.contains(&AccessQuery::Verb("spawn_agent".into())) {
        lesson.warnings.push("a child must lie inside its parent, so add what the run's children hold".into());
    }
    let denied = attempts.iter().filter(|it| it.fate == Verdict::Denied && !trace.allowed.contains(&it.want));
    let report = Report { denied: denied.map(|it| it.want.to_string()).collect(), lesson };

    if let Some(path) = &args.output {
        let written =
            std::fs::File::create_new(path).and_then(|mut file| file.write_all(report.lesson.manifest.as_bytes()));
        written.with_context(|| format!("cannot create {}", path.display()))?;
    }
    if args.json {
        print_json(&report)?;
    } else {
        if args.output.is_none() {
            output::print(&mut std::io::stdout(), report.lesson.manifest.trim_end())?;
        }
        let Report { lesson: Learned { unused, missing, warnings, .. }, denied } = &report;
        let remarks = unused.iter().map(|grant| ("never used", grant));
        let remarks = remarks.chain(denied.iter().map(|want| ("was denied, and still is", want)));
        let remarks = remarks.chain(warnings.iter().map(|warning| ("warning", warning)));
        for (lead, text) in
            remarks.chain(missing.iter().map(|want| ("the run did this, and the manifest would deny it", want)))
        {
            print_error(&format!("{lead}: {text}"));
        }
    }
    Ok(report.lesson.missing.is_empty())
}
