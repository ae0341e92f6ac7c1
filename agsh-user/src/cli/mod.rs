//! The command line, with a file for each command.

mod audit;
mod client;
mod kill;
mod ps;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// A shell for AI agents: the kernel holds every process of a run to its manifest.
#[derive(Parser)]
#[command(name = "agsh", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List live runs.
    Ps(ps::Args),
    /// End a run and all its processes.
    Kill(kill::Args),
    /// Read and check the log.
    Audit(audit::Args),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    match Cli::parse().command {
        Command::Ps(args) => ps::run(args),
        Command::Kill(args) => kill::run(args),
        Command::Audit(args) => audit::run(args),
    }
}
