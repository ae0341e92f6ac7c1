//! Names a past run on the command line, and reads its history from the log.

use std::path::{Path, PathBuf};

use agsh_api::proto::audit_client::AuditClient;
use agsh_api::proto::{StatusRequest, TailRequest};
use agsh_base::home::Home;
use agsh_compare::RunHistory;
use anyhow::{Context as _, anyhow, ensure};
use clap::builder::NonEmptyStringValueParser;
use tonic::transport::Channel;

use crate::connection;

/// The limit on the size of one run's events, which are all held in memory.
const MAX_MEBIBYTES: usize = 2048;

// The arguments that name a past run and the current location of its workspace.
#[derive(clap::Args)]
pub(crate) struct PastRun {
    /// The run's id, as `agsh ps --all` shows it.
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub run: String,
    /// Where the project is now [default: the run's original workspace].
    #[arg(long, value_name = "DIR")]
    pub workspace: Option<PathBuf>,
}

impl PastRun {
    pub(crate) fn workspace(&self, history: &RunHistory) -> anyhow::Result<PathBuf> {
        let Some(given) = &self.workspace else { return Ok(history.started.workspace.clone().into()) };
        given.canonicalize().with_context(|| format!("cannot use {} as the workspace", given.display()))
    }
}

pub(crate) fn require_workspace(workspace: &Path) -> anyhow::Result<()> {
    ensure!(workspace.is_dir(), "the workspace {} is gone; name a copy with --workspace", workspace.display());
    Ok(())
}

pub(crate) async fn read_history(home: &Home, run_id: &str) -> anyhow::Result<RunHistory> {
    read_history_with(&mut AuditClient::new(connection::connect(home).await?), run_id).await
}

pub(crate) async fn read_history_with(audit: &mut AuditClient<Channel>, run_id: &str) -> anyhow::Result<RunHistory> {
    let mut events =
        connection::into_result(audit.tail(TailRequest { run_id: run_id.into(), ..TailRequest::default() }).await)?;
    let mut next = async || events.message().await.map_err(|status| connection::to_error(&status));
    let first = next().await?.ok_or_else(|| anyhow!("you have no run `{run_id}`; `agsh ps --all` lists the latest"))?;
    let pruned = connection::into_result(audit.status(StatusRequest {}).await)?.pruned_through_seq;
    let mut history =
        RunHistory::begin(first, pruned).with_context(|| format!("retention has dropped the start of run {run_id}"))?;
    while let Some(event) = next().await? {
        history.add(event, MAX_MEBIBYTES)?;
    }
    Ok(history)
}
