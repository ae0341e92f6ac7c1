//! `agsh pause` and `agsh resume`: freeze a run and its children, and let them continue.

use std::process::ExitCode;

use agsh_api::proto::runs_client::RunsClient;
use agsh_api::proto::{PauseRequest, ResumeRequest};
use agsh_base::home::Home;
use agsh_base::output;
use agsh_ipc::run::Tier;

use crate::commands::kill::Args;
use crate::connection;

pub(crate) fn pause(args: Args) -> ExitCode {
    connection::execute(async {
        let mut runs = RunsClient::new(connection::connect(&Home::from_env()).await?);
        if connection::into_result(runs.pause(PauseRequest { run_id: args.run }).await)?.enforcement
            == Tier::Landlock.name()
        {
            output::print_error("the Landlock tier pauses with SIGSTOP, which a hostile program can prepare to undo");
        }
        Ok(ExitCode::SUCCESS)
    })
}

pub(crate) fn resume(args: Args) -> ExitCode {
    connection::execute(async {
        let mut runs = RunsClient::new(connection::connect(&Home::from_env()).await?);
        connection::into_result(runs.resume(ResumeRequest { run_id: args.run }).await).map(|_| ExitCode::SUCCESS)
    })
}
