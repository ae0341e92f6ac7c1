//! `agsh diff`, `agsh replay`, `agsh learn` and `agsh impact`. Each reads the full history of a run from the log, with the caller's
//! own permissions.

mod diff;
mod execute;
mod impact;
mod learn;
mod past_run;
mod print;
mod replay;

use std::process::ExitCode;

use agsh_base::home::Home;

use crate::connection;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Compare two runs. Exits with 0 if they did the same, 1 if not, and 2 on an error.
    Diff(diff::Args),
    /// Check what a run did against its own manifest or another. Exits with 1 if anything would be refused.
    Replay(replay::Args),
    /// Print the smallest manifest that a run with --record needed, and list the grants that it never used.
    Learn(learn::Args),
    /// Check the runs in the log against a proposed host.toml. Exits with 1 if it would refuse or break any.
    Impact(impact::Args),
}

pub(crate) fn run(command: Command) -> ExitCode {
    let home = Home::from_env();
    connection::execute(async {
        let is_clean = match command {
            Command::Diff(args) => diff::run(&home, args).await?,
            Command::Replay(args) => replay::run(&home, args).await?,
            Command::Learn(args) => learn::run(&home, args).await?,
            Command::Impact(args) => impact::run(&home, args).await?,
        };
        Ok(if is_clean { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    })
}
