//! `agsh pause` and `agsh resume`

use std::process::ExitCode;

use super::client;
use super::kill::Args;
use crate::enforcer::messages::Tier;
use crate::home::Home;
use crate::proto::{PauseRequest, ResumeRequest, runs_client::RunsClient};

pub fn pause(args: Args) -> ExitCode {
    client::execute(async {
        let mut runs = RunsClient::new(client::connect(&Home::from_env()).await?);
        if client::answer(runs.pause(PauseRequest { run_id: args.run }).await)?.enforcement == Tier::Landlock.name() {
            client::complain("the Landlock tier pauses with SIGSTOP, which a hostile program can prepare to undo");
        }
        Ok(ExitCode::SUCCESS)
    })
}

pub fn resume(args: Args) -> ExitCode {
    client::execute(async {
        let mut runs = RunsClient::new(client::connect(&Home::from_env()).await?);
        client::answer(runs.resume(ResumeRequest { run_id: args.run }).await).map(|_| ExitCode::SUCCESS)
    })
}
