//! `agsh kill`: ends a run.

use std::process::ExitCode;

use super::client;
use crate::home::Home;
use crate::proto::{KillRequest, runs_client::RunsClient};

#[derive(clap::Args)]
pub struct Args {
    /// The run's id, as `agsh ps` shows it.
    run: String,
}

pub fn run(args: Args) -> ExitCode {
    client::execute(kill(&Home::from_env(), args.run))
}

async fn kill(home: &Home, run_id: String) -> anyhow::Result<ExitCode> {
    match RunsClient::new(client::connect(home).await?).kill(KillRequest { run_id }).await {
        Ok(_) => Ok(ExitCode::SUCCESS),
        Err(status) if status.code() == tonic::Code::NotFound => {
            client::complain(&format!("{}; `agsh ps` lists them", status.message()));
            Ok(ExitCode::FAILURE)
        }
        Err(status) => Err(client::failure(&status)),
    }
}
