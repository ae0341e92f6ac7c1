//! `agsh ps`: lists live runs.

use std::process::ExitCode;

use super::client;
use crate::audit::render;
use crate::home::Home;
use crate::proto::{self, ListRequest, Run, runs_client::RunsClient};
use crate::text;

/// A list grows with the runs' command lines, past the 4 MiB that a client accepts by default.
const MAX_LIST_BYTES: usize = 256 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// Print a JSON array, with an object for each run.
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> ExitCode {
    client::execute(ps(args))
}

async fn ps(args: Args) -> anyhow::Result<ExitCode> {
    let mut runs = RunsClient::new(client::connect(&Home::from_env()).await?).max_decoding_message_size(MAX_LIST_BYTES);
    let mut runs = runs.list(ListRequest {}).await.map_err(|status| client::failure(&status))?.into_inner().runs;
    runs.sort_by_key(|run| run.started_unix_nano);
    client::print(&mut std::io::stdout(), &if args.json { render::json(&runs)? } else { table(&runs) })?;
    Ok(ExitCode::SUCCESS)
}

fn table(runs: &[Run]) -> String {
    let mut rows = vec![["RUN", "USER", "PID", "ENFORCEMENT", "STARTED", "WORKSPACE", "COMMAND"].map(String::from)];
    rows.extend(runs.iter().map(|run| {
        let (pid, started) = (run.pid.to_string(), proto::rfc3339(run.started_unix_nano, 0));
        [&run.run_id, &run.user, &pid, &run.enforcement, &started, &run.workspace, &render::command(&run.command)]
            .map(|cell| text::printable(cell))
    }));
    let widths: Vec<usize> = (0..rows[0].len())
        .map(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0))
        .collect();
    let lines = rows.iter().map(|[padded @ .., last]| {
        let cells = padded.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}"));
        cells.chain([last.clone()]).collect::<Vec<_>>().join("  ")
    });
    lines.collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_is_one_aligned_line_whatever_its_command() {
        let run = Run {
            run_id: "r-001".into(),
            user: "ann".into(),
            pid: 42,
            enforcement: "bpf".into(),
            workspace: "/w".into(),
            command: vec!["sh".into(), "a\nb".into()],
            ..Run::default()
        };
        assert_eq!(
            table(&[run]),
            "RUN    USER  PID  ENFORCEMENT  STARTED               WORKSPACE  COMMAND\n\
             r-001  ann   42   bpf          1970-01-01T00:00:00Z  /w         sh \"a\\nb\""
        );
    }
}
