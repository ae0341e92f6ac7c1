//! `agsh ps`: lists runs.

use std::process::ExitCode;

use agsh_api::proto::runs_client::RunsClient;
use agsh_api::proto::{self, ListRunsRequest, Run};
use agsh_api::render;
use agsh_base::home::Home;
use agsh_base::output;

use crate::connection::{self, MAX_LIST_BYTES};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Also list the latest runs that have ended. An auditor sees every user's.
    #[arg(long)]
    all: bool,
    /// Print a JSON array, with an object for each run.
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> ExitCode {
    connection::execute(ps(args))
}

async fn ps(args: Args) -> anyhow::Result<ExitCode> {
    let mut service =
        RunsClient::new(connection::connect(&Home::from_env()).await?).max_decoding_message_size(MAX_LIST_BYTES);
    let runs = connection::into_result(service.list(ListRunsRequest { all: args.all }).await)?.runs;
    output::print(&mut std::io::stdout(), &if args.json { output::json(&runs)? } else { table(&runs) })?;
    Ok(ExitCode::SUCCESS)
}

fn table(runs: &[Run]) -> String {
    let rows = runs.iter().map(|run| {
        let pid = if run.pid == 0 { "-".into() } else { run.pid.to_string() };
        let user = render::qualified_name(&run.user, &run.identity);
        let started = proto::rfc3339(run.started_unix_nano, 0);
        let server = if run.server.is_empty() { String::new() } else { format!("(server {}) ", run.server) };
        let command = server + &render::command(&run.command);
        [&run.run_id, &user, &run.state, &pid, &run.enforcement, &started, &run.workspace, &command].map(Clone::clone)
    });
    output::table(["RUN", "USER", "STATE", "PID", "ENFORCEMENT", "STARTED", "WORKSPACE", "COMMAND"], rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_is_one_aligned_line_whatever_its_command() {
        let run = Run {
            run_id: "r-001".into(),
            user: "ann".into(),
            state: "paused".into(),
            pid: 42,
            enforcement: "bpf".into(),
            workspace: "/w".into(),
            command: vec!["sh".into(), "a\nb".into()],
            ..Run::default()
        };
        assert_eq!(
            table(&[run]),
            "RUN    USER  STATE   PID  ENFORCEMENT  STARTED               WORKSPACE  COMMAND\n\
             r-001  ann   paused  42   bpf          1970-01-01T00:00:00Z  /w         sh \"a\\nb\""
        );
    }
}
