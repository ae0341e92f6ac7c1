//! `agsh attest`: prints a signed in-toto statement about a run.

use std::io::stdout;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use agsh_api::proto::audit_client::AuditClient;
use agsh_api::proto::event::Kind;
use agsh_api::proto::{AttestRequest, TailRequest};
use agsh_base::home::Home;
use agsh_base::{output, text};
use agsh_git::command::Git;
use agsh_git::repository;
use anyhow::Context as _;
use clap::builder::NonEmptyStringValueParser;

use crate::connection;

/// Base64 and JSON's escapes make the envelope several times as large as what the statement lists.
const MAX_ENVELOPE_BYTES: usize = 64 << 20;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The run's id, as `agsh ps --all` shows it.
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    run: String,
    /// Where the project is now, to look for the run's commits [default: the run's original workspace].
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Write the statement to this file.
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub(crate) fn run(args: Args) -> ExitCode {
    connection::execute(attest(args))
}

async fn attest(Args { run: run_id, workspace, output: file }: Args) -> anyhow::Result<ExitCode> {
    let channel = connection::connect(&Home::from_env()).await?;
    let mut audit = AuditClient::new(channel).max_decoding_message_size(MAX_ENVELOPE_BYTES);
    let kinds = vec!["run_started".into(), "run_ended".into()];
    let mut events = connection::into_result(
        audit.tail(TailRequest { run_id: run_id.clone(), kinds, ..TailRequest::default() }).await,
    )?;
    let mut bounds = Vec::new();
    while let Some(event) = events.message().await.map_err(|status| connection::to_error(&status))? {
        bounds.push(event);
    }
    let mut commits = Vec::new();
    if let [start, end] = &bounds[..]
        && let Some(Kind::RunStarted(started)) = &start.kind
    {
        let workspace = workspace.unwrap_or_else(|| text::to_path(&started.workspace));
        let [since, until] = [start, end].map(|event| event.time_unix_nano / 1_000_000_000);
        commits = commits_between(&workspace, since, until).context("cannot list the run's commits")?;
    }
    let envelope = connection::into_result(audit.attest(AttestRequest { run_id, commits }).await)?.envelope;
    match file {
        Some(file) => {
            std::fs::write(&file, envelope + "\n").with_context(|| format!("cannot write {}", file.display()))?;
        }
        None => drop(output::print(&mut stdout(), &envelope)?),
    }
    Ok(ExitCode::SUCCESS)
}

/// Lists the commits whose committer's time is within those seconds, including those that only a reflog still has.
fn commits_between(workspace: &Path, since: i64, until: i64) -> anyhow::Result<Vec<String>> {
    let hint = "say where it is now with --workspace";
    let workspace = workspace.canonicalize().with_context(|| format!("cannot find {}; {hint}", workspace.display()))?;
    let Some(repository) = repository::discover(&workspace, &[]) else { return Ok(Vec::new()) };
    let git = Git::installed(&repository).context("git is not installed")?;
    Ok(git
        .lines(&["rev-list", "--all", "--reflog", &format!("--max-age={since}"), &format!("--min-age={until}")], "")?)
}
