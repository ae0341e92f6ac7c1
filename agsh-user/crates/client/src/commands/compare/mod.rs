//! `agsh diff`, `agsh replay` and `agsh learn`. Each reads whole runs from the log, with the caller's own rights.

pub(crate) mod again;
pub(crate) mod diff;
pub(crate) mod learn;
pub(crate) mod replay;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use agsh_api::proto::audit_client::AuditClient;
use agsh_api::proto::{StatusRequest, TailRequest};
use agsh_base::home::Home;
use agsh_base::{output, text};
use agsh_compare::RunHistory;
use anyhow::{Context as _, anyhow};
use clap::builder::NonEmptyStringValueParser;

use crate::connection;

/// Of one run's events, which are all in memory.
const MAX_MEBIBYTES: usize = 2048;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Compare two runs. Exits with 0 if they did the same, 1 if not, and 2 on an error.
    Diff(diff::Args),
    /// Check what a run did against its own manifest or another. Exits with 1 if anything would be refused.
    Replay(replay::Args),
    /// Print the least manifest that a run with --record needed, and name the grants that it never used.
    Learn(learn::Args),
}

/// A run, and where it is taken to have been.
#[derive(clap::Args)]
struct Past {
    /// The run's id, as `agsh ps --all` shows it.
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    run: String,
    /// Where the project is now [default: where it was].
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
}

impl Past {
    fn workspace(&self, story: &RunHistory) -> anyhow::Result<PathBuf> {
        let Some(given) = &self.workspace else { return Ok(story.started.workspace.clone().into()) };
        given.canonicalize().with_context(|| format!("cannot use {} as the workspace", given.display()))
    }
}

fn must_exist(workspace: &Path) -> anyhow::Result<()> {
    anyhow::ensure!(workspace.is_dir(), "the workspace {} is gone; name a copy with --workspace", workspace.display());
    Ok(())
}

pub(crate) fn run(command: Command) -> ExitCode {
    let home = Home::from_env();
    connection::execute(async {
        let is_clean = match command {
            Command::Diff(args) => diff::run(&home, args).await?,
            Command::Replay(args) => replay::run(&home, args).await?,
            Command::Learn(args) => learn::run(&home, args).await?,
        };
        Ok(if is_clean { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    })
}

async fn read_story(home: &Home, run_id: &str) -> anyhow::Result<RunHistory> {
    let mut audit = AuditClient::new(connection::connect(home).await?);
    let mut events =
        connection::answer(audit.tail(TailRequest { run_id: run_id.into(), ..TailRequest::default() }).await)?;
    let mut next = async || events.message().await.map_err(|status| connection::failure(&status));
    let first = next().await?.ok_or_else(|| anyhow!("you have no run `{run_id}`; `agsh ps --all` lists the latest"))?;
    let pruned = connection::answer(audit.status(StatusRequest {}).await)?.pruned_through_seq;
    let mut story =
        RunHistory::begin(first, pruned).with_context(|| format!("retention has dropped the start of run {run_id}"))?;
    while let Some(event) = next().await? {
        story.add(event, MAX_MEBIBYTES)?;
    }
    Ok(story)
}

/// Prints lines that may hold a run's text.
fn print_lines(lines: &[String]) -> anyhow::Result<()> {
    let lines: Vec<_> = lines.iter().map(|line| text::printable(line)).collect();
    output::print(&mut std::io::stdout(), &lines.join("\n")).map(drop)
}

fn print_json(report: &impl serde::Serialize) -> anyhow::Result<()> {
    output::print(&mut std::io::stdout(), &output::json(report)?).map(drop)
}
