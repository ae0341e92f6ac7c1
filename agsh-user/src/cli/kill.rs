//! `agsh kill`: ends a run.

use std::process::ExitCode;

use super::client;
use crate::home::Home;
use crate::proto::{KillRequest, runs_client::RunsClient};

#[derive(clap::Args)]
pub struct Args {
    /// The run's id, as `agsh ps` shows it.
    pub run: String,
}

pub fn run(args: Args) -> ExitCode {
    client::execute(async {
        let mut runs = RunsClient::new(client::connect(&Home::from_env()).await?);
        client::answer(runs.kill(KillRequest { run_id: args.run }).await).map(|_| ExitCode::SUCCESS)
    })
}
