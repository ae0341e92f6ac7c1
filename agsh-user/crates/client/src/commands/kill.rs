//! `agsh kill`: ends a run.

use std::process::ExitCode;

use agsh_api::proto::KillRequest;
use agsh_api::proto::runs_client::RunsClient;
use agsh_base::home::Home;

use crate::connection;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The run's id, as `agsh ps` shows it.
    pub run: String,
}

pub(crate) fn run(args: Args) -> ExitCode {
    connection::execute(async {
        let mut runs = RunsClient::new(connection::connect(&Home::from_env()).await?);
        connection::into_result(runs.kill(KillRequest { run_id: args.run }).await).map(|_| ExitCode::SUCCESS)
    })
}
