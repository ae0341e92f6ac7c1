//! `agsh learn`: derives the smallest manifest that allows what a recorded run did.

use std::collections::BTreeSet;
use std::io::Write as _;
use std::path::PathBuf;

use agsh_api::render;
use agsh_base::home::Home;
use agsh_base::output::{self, print_error};
use agsh_compare::learn::learn;
use agsh_compare::{Learned, Verdict, attempts, canonical};
use agsh_credentials::{REDACTED, find};
use agsh_manifest::AccessQuery;
use anyhow::{Context as _, ensure};
use serde::Serialize;

use crate::commands::compare::past_run::{PastRun, read_history, require_workspace};
use crate::commands::compare::print::print_json;

/// How much of the command is quoted in the first line of the manifest.
const TITLE_CHARS: usize = 80;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    past: PastRun,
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
    learned: Learned,
    /// The accesses that were denied to the run, and that the learned manifest denies too.
    denied: BTreeSet<String>,
}

pub(crate) async fn run(home: &Home, args: Args) -> anyhow::Result<bool> {
    let history = read_history(home, &args.past.run).await?;
    ensure!(
        history.has_kernel_events(),
        "the landlock tier logs nothing of what programs do, so there is nothing to learn from"
    );
    ensure!(history.has_reads(), "the log does not say what run {} read; start it again with --record", history.run_id);
    let workspace = args.past.workspace(&history)?;
    require_workspace(&workspace)?;
    let (attempts, trace) = attempts::read(&history, &workspace);
    // Redact the command here too, because a log written by the first release has it unredacted.
    let command = find::redact_command(&history.started.command, |_| Vec::new());
    let command: String = render::command(&command).chars().take(TITLE_CHARS).collect();
    let own = canonical::parse(&history.started.manifest, Some(&workspace))?;
    let mut learned = learn(&trace, &own, home, &format!("Learned from run {}: {command}", history.run_id))?;
    learned.warnings.extend(history.gaps());
    if own.canonical() != history.started.manifest && args.past.workspace.is_none() {
        learned.warnings.push("the run's manifest has settings that are not learned; copy them by hand".into());
    }
    if learned.manifest.lines().skip(1).any(|line| line.contains(REDACTED)) {
        learned.warnings.push(format!("write a wildcard where the manifest has {REDACTED}"));
    }
    if trace.allowed.contains(&AccessQuery::Verb("spawn_agent".into())) {
        learned.warnings.push("a child must lie inside its parent, so add what the run's children hold".into());
    }
    let denied = attempts.iter().filter(|it| it.verdict == Verdict::Denied && !trace.allowed.contains(&it.query));
    let report = Report { denied: denied.map(|it| it.query.to_string()).collect(), learned };

    if let Some(path) = &args.output {
        let written =
            std::fs::File::create_new(path).and_then(|mut file| file.write_all(report.learned.manifest.as_bytes()));
        written.with_context(|| format!("cannot create {}", path.display()))?;
    }
    if args.json {
        print_json(&report)?;
    } else {
        if args.output.is_none() {
            output::print(&mut std::io::stdout(), report.learned.manifest.trim_end())?;
        }
        let Report { learned: Learned { unused, missing, warnings, .. }, denied } = &report;
        for grant in unused {
            print_error(&format!("never used: {grant}"));
        }
        for query in denied {
            print_error(&format!("was denied, and still is: {query}"));
        }
        for warning in warnings {
            print_error(&format!("warning: {warning}"));
        }
        for query in missing {
            print_error(&format!("the run did this, and the manifest would deny it: {query}"));
        }
    }
    Ok(report.learned.missing.is_empty())
}
